//! One file for each thing that can go wrong. A detector reads the index, and gives typed evidence.

pub mod causes;
pub mod caveats;
pub mod cycle;
pub mod estimates;
pub mod gc_stall;
pub mod guesses;
pub mod host_growth;
pub mod imbalance;
pub mod killed;
pub mod leak;
pub mod logged_failure;
pub mod need;
pub mod out_of_memory;
pub mod outside_growth;
pub mod pinned_rounding;
pub mod retries;
pub mod truncated;
pub mod wrong_device;

use std::cmp::Reverse;

use crate::index::device::{DeviceIndex, ProcessIndex};
use crate::index::job::JobIndex;
use crate::index::site::Site;

/// The figures of one kind of problem, and the search for it.
///
/// A detector implements the search for the scope that it needs: a device, a process or the job.
pub trait Detector: Sized {
    fn on_device(_: &DeviceIndex<'_>) -> Vec<Self> {
        Vec::new()
    }

    fn on_process(_: &ProcessIndex<'_>) -> Vec<Self> {
        Vec::new()
    }

    fn on_job(_: &JobIndex<'_>) -> Vec<Self> {
        Vec::new()
    }

    /// The finding's `kind` in JSON.
    fn kind(&self) -> &'static str;

    /// The memory concerned.
    fn bytes(&self) -> Option<u64> {
        None
    }

    /// The line to look at.
    fn site(&self) -> Option<&Site> {
        None
    }

    /// The rank to blame. Only a search of the whole job has to name one.
    fn rank(&self) -> Option<u32> {
        None
    }

    /// Whether it matters enough to be a finding.
    fn is_finding(&self) -> bool {
        true
    }

    /// Sorts the findings of one detector, lowest first. By default the largest comes first.
    fn order(&self) -> (u8, Reverse<Option<u64>>) {
        (0, Reverse(self.bytes()))
    }
}

/// Declares [`Evidence`], and makes each of its searches run every detector.
macro_rules! evidence {
    ($($(#[$doc:meta])* $variant:ident($detector:ty),)*) => {
        /// What a detector found. The most urgent kind comes first.
        #[derive(Debug, Clone)]
        #[allow(clippy::large_enum_variant, reason = "a run has few findings")]
        pub enum Evidence { $($(#[$doc])* $variant($detector),)* }

        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        enum Urgency { $($variant,)* }

        impl Evidence {
            pub(crate) fn on_device(index: &DeviceIndex<'_>) -> Vec<Self> {
                let found = std::iter::empty();
                found$(.chain(<$detector>::on_device(index).into_iter().map(Self::$variant)))*.collect()
            }

            pub(crate) fn on_process(index: &ProcessIndex<'_>) -> Vec<Self> {
                let found = std::iter::empty();
                found$(.chain(<$detector>::on_process(index).into_iter().map(Self::$variant)))*.collect()
            }

            pub(crate) fn on_job(index: &JobIndex<'_>) -> Vec<Self> {
                let found = std::iter::empty();
                found$(.chain(<$detector>::on_job(index).into_iter().map(Self::$variant)))*.collect()
            }

            pub(crate) fn kind(&self) -> &'static str {
                match self { $(Self::$variant(found) => found.kind(),)* }
            }

            pub(crate) fn bytes(&self) -> Option<u64> {
                match self { $(Self::$variant(found) => found.bytes(),)* }
            }

            pub(crate) fn site(&self) -> Option<&Site> {
                match self { $(Self::$variant(found) => found.site(),)* }
            }

            pub(crate) fn is_finding(&self) -> bool {
                match self { $(Self::$variant(found) => found.is_finding(),)* }
            }

            /// The rank that a search of the whole job blames. Its message names that rank.
            pub fn rank(&self) -> Option<u32> {
                match self { $(Self::$variant(found) => found.rank(),)* }
            }

            /// Sorts findings for a report.
            pub(crate) fn order(&self) -> impl Ord + use<> {
                match self { $(Self::$variant(found) => (Urgency::$variant, found.order()),)* }
            }
        }
    };
}

evidence! {
    /// A request for memory failed.
    OutOfMemory(out_of_memory::OutOfMemory),
    /// The process died without closing its capture.
    Killed(killed::Killed),
    /// A rank puts tensors on another rank's GPU.
    WrongDevice(wrong_device::WrongDevice),
    /// A site gains memory from step to step.
    Leak(leak::Leak),
    /// Much of the peak is memory that the job can do without.
    Cause(causes::Cause),
    /// Only reference cycles kept some tensors alive.
    Cycle(cycle::Cycle),
    /// Host memory keeps growing.
    HostGrowth(host_growth::HostGrowth),
    /// Memory outside the allocator keeps growing on a device.
    OutsideGrowth(outside_growth::OutsideGrowth),
    /// Buffers of pinned memory take much more than they ask for.
    PinnedRounding(pinned_rounding::PinnedRounding),
    /// The allocator keeps releasing its cache in order to serve requests.
    Retries(retries::Retries),
    /// One rank's peak is far above the others'.
    Imbalance(imbalance::Imbalance),
    /// Python's garbage collector takes a large share of the job's time.
    GcStall(gc_stall::GcStall),
    /// Part of the history is lost.
    Truncated(truncated::Truncated),
}

impl Evidence {
    /// Whether it is growth that fills a device or the host within a long training run.
    pub fn will_fill_memory(&self) -> bool {
        let steps = match self {
            Self::Leak(leak) => leak.steps_until_full,
            Self::HostGrowth(growth) => growth.steps_until_full(),
            Self::OutsideGrowth(growth) => growth.steps_until_full,
            _ => None,
        };
        steps.is_some_and(|steps| steps <= leak::PLAUSIBLE_STEPS)
    }

    /// Whether this kind of problem ends a job.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::OutOfMemory(_) | Self::Killed(_))
    }
}
