//! The answer of `memgauge leaks`.

use std::cmp::Reverse;

use memgauge_trace::Interner;
use serde::Serialize;

use super::SCHEMA;
use super::report::Finding;
use super::run::{Run, Unreadable};
use crate::detect::Evidence;
use crate::detect::leak::{self, LeakDoubt};
use crate::index::device::DeviceIndex;
use crate::index::site::Site;
use crate::messages;

/// What `memgauge leaks` says.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Leaks {
    /// [`SCHEMA`].
    pub schema: u32,
    /// Whether there was enough data for a verdict. If not, a note says what is lacking.
    pub conclusive: bool,
    /// The number of finished steps, as in the report.
    pub steps: u64,
    /// For a job with no steps, the number of its loop's iterations that were compared.
    pub iterations: u64,
    /// Whether those steps were inferred from the allocations, because nothing marked them.
    pub steps_inferred: bool,
    /// The leaks, fastest first.
    pub leaks: Vec<Leak>,
    /// The report's findings of the kinds `leak`, `cycle` and `host_growth`.
    pub findings: Vec<Finding>,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
}

/// One site that keeps gaining memory.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Leak {
    /// The rank of the process.
    pub rank: u32,
    /// `cpu`, `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// The line that allocates the memory.
    pub site: Option<Site>,
    /// The mean gain in a step.
    pub bytes_per_step: u64,
    /// The gain so far, after the first step.
    pub bytes: u64,
    /// How many more steps the device has room for, counting all of its leaks, if its size is known.
    pub steps_until_full: Option<u64>,
    /// The variable that keeps the memory, in words, if the recorder saw it.
    pub holder: Option<String>,
}

/// What a summary keeps for this answer. Unlike the findings, it has every leak.
#[derive(Debug, Clone)]
pub(super) struct DeviceLeaks {
    leaks: Vec<leak::Leak>,
    /// A note on the fastest growth that does no harm.
    pub harmless: Option<String>,
    steps: u64,
    iterations: u64,
    steps_inferred: bool,
    doubt: Option<LeakDoubt>,
}

impl DeviceLeaks {
    pub fn of(index: &DeviceIndex<'_>, evidence: &[Evidence]) -> Self {
        let leaks = evidence.iter().filter_map(|found| match found {
            Evidence::Leak(leak) => Some(leak.clone()),
            _ => None,
        });
        let (leaks, harmless): (Vec<_>, Vec<_>) = leaks.partition(|leak| leak.harmless.is_none());
        Self {
            leaks,
            harmless: harmless.first().and_then(messages::growth::harmless),
            steps: index.step_count(),
            iterations: if index.steps.are_iterations { index.steps.ends.len() as u64 } else { 0 },
            steps_inferred: index.steps.inferred,
            doubt: LeakDoubt::of(index),
        }
    }
}

impl Run {
    /// The answer of `memgauge leaks`.
    pub fn leaks(&self) -> Leaks {
        let leaks = self.device_summaries().flat_map(|device| {
            device.leaks.leaks.iter().map(|leak| Leak {
                rank: device.report.rank,
                device_type: device.report.device_type,
                device_index: device.report.device_index,
                site: leak.site.clone(),
                bytes_per_step: leak.bytes_per_step,
                bytes: leak.bytes,
                steps_until_full: leak.steps_until_full,
                holder: messages::growth::holder_of_leak(leak),
            })
        });
        let mut leaks: Vec<_> = leaks.collect();
        leaks.sort_by_key(|leak| Reverse(leak.bytes_per_step));
        let findings = self.findings.iter().filter(|finding| {
            matches!(
                *finding.evidence,
                Evidence::Leak(_) | Evidence::Cycle(_) | Evidence::HostGrowth(_)
            )
        });
        let mut notes: Vec<_> =
            self.leak_doubts().into_iter().map(messages::caveats::leak_doubt).collect();
        notes
            .extend(self.lead_index().is_none().then(|| messages::headlines::NO_MEMORY.to_owned()));
        let longest =
            self.deciding_devices().max_by_key(|device| (device.steps, device.iterations));
        let conclusive = notes.is_empty();
        notes.extend(self.harmless_growth());
        Leaks {
            schema: SCHEMA,
            conclusive,
            iterations: longest.map_or(0, |device| device.iterations),
            steps: longest.map_or(0, |device| device.steps),
            steps_inferred: longest.is_some_and(|device| device.steps_inferred),
            leaks,
            findings: findings.cloned().collect(),
            notes,
            unreadable: self.unreadable.clone(),
        }
    }

    /// A note on growth that does no harm, from the first device that has some.
    pub(super) fn harmless_growth(&self) -> Option<String> {
        self.device_summaries().find_map(|device| device.leaks.harmless.clone())
    }

    /// Each reason why the run cannot be declared free of leaks, once.
    pub(super) fn leak_doubts(&self) -> Vec<LeakDoubt> {
        let doubts: Interner<_> =
            self.deciding_devices().filter_map(|device| device.doubt).collect();
        doubts.into_iter().collect()
    }

    /// In a job with an accelerator, the CPU may have too few events to tell anything.
    fn deciding_devices(&self) -> impl Iterator<Item = &DeviceLeaks> {
        let has_accelerator = self.devices().any(|device| device.is_accelerator());
        let devices = self.device_summaries();
        devices.filter(move |it| it.report.is_accelerator() == has_accelerator).map(|it| &it.leaks)
    }
}
