//! Questions about any range or moment of a trace, for pictures. An answer's cost depends on the
//! pixels asked for, and no file is opened.
//!
//! A moment is a count of a device's events.

mod axis;
mod bands;
mod flame;
mod index;
mod levels;
mod locate;
mod moment;
mod segments;
mod window;

use std::sync::OnceLock;

pub use axis::Axis;
pub use bands::{Band, Stacking};
pub use flame::{Flame, FlameNode};
use index::Index;
pub use locate::{Place, Target};
use memgauge_trace::{DeviceTrace, FrameId, StackId, Trace};
pub use moment::{Filter, Moment, StackShare};
pub use segments::SegmentMap;
use serde::Serialize;
pub use window::{Allocation, Span, Window};

use crate::Kind;
use crate::site::Sites;

/// A trace, with an index of each device that has been asked about.
pub struct Explorer {
    trace: Trace,
    indexes: Vec<OnceLock<Index>>,
}

/// One device of an [`Explorer`].
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    /// The whole trace.
    pub trace: &'a Trace,
    /// The device's own.
    pub history: &'a DeviceTrace,
    index: &'a Index,
}

impl Explorer {
    /// It indexes nothing yet.
    pub fn new(trace: Trace) -> Self {
        Self { indexes: trace.devices.iter().map(|_| OnceLock::new()).collect(), trace }
    }

    /// The trace.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The device that PyTorch calls `name`.
    pub fn scene(&self, name: &str) -> Option<Scene<'_>> {
        self.trace.devices.iter().position(|it| it.device.to_string() == name).map(|it| self.at(it))
    }

    /// Gives for each stack its site's frame.
    pub fn sites(&self) -> impl FnMut(StackId) -> Option<FrameId> {
        let mut sites = Sites::new(&self.trace, false);
        move |stack| sites.frames(stack)[0]
    }

    /// Every device.
    pub fn scenes(&self) -> impl Iterator<Item = Scene<'_>> {
        (0..self.indexes.len()).map(|it| self.at(it))
    }

    fn at(&self, place: usize) -> Scene<'_> {
        let (trace, history) = (&self.trace, &self.trace.devices[place]);
        Scene {
            trace,
            history,
            index: self.indexes[place].get_or_init(|| Index::new(trace, history)),
        }
    }
}

/// What holds for every picture of a device.
#[derive(Debug, Clone, Serialize)]
pub struct Outline {
    /// The moments, and so the length of [`Axis::Events`].
    pub moments: u64,
    /// The length of [`Axis::Time`], if the trace has a clock.
    pub duration_us: Option<u64>,
    /// The first moment with the most requested bytes.
    pub peak: u64,
    /// The latest failed request.
    pub oom: Option<u64>,
    /// Whether it has a caching allocator, and so segments.
    pub caches: bool,
    /// The device's bytes in all, where they are known.
    pub capacity_bytes: Option<u64>,
    /// Whether kinds rest only on stacks and lifetimes.
    pub kinds_inferred: bool,
    /// Whether steps were found from the events.
    pub steps_inferred: bool,
}

impl Scene<'_> {
    /// What holds for every picture of it.
    pub fn outline(&self) -> Outline {
        let index = self.index;
        Outline {
            moments: self.history.event_count().saturating_add(1),
            duration_us: index.clock.map(|(first, last)| last - first + 1),
            peak: index.peak,
            oom: index.ooms.last().copied(),
            caches: self.history.device.caches(),
            capacity_bytes: index.capacity,
            kinds_inferred: index.kinds_inferred,
            steps_inferred: index.steps_inferred,
        }
    }

    /// Each step's number and its last moment.
    pub fn steps(&self) -> &[(u64, u64)] {
        &self.index.steps
    }

    /// The step that `moment` is in. After the last finished one, it is the next.
    pub fn step(&self, moment: u64) -> Option<u64> {
        self.index.step(moment)
    }

    /// Each run of one phase, with its first and its last moment.
    pub fn phases(&self) -> impl Iterator<Item = (&'static str, u64, u64)> {
        self.index.phases.iter().map(|it| (it.0.name(), it.1, it.2))
    }

    /// The moments of failed requests.
    pub fn ooms(&self) -> &[u64] {
        &self.index.ooms
    }

    /// The kind of the block that the event before `moment` allocated.
    pub fn kind_of_new(&self, moment: u64) -> Option<Kind> {
        let row = self.index.lives.binary_search_by_key(&moment, |it| it.from).ok()?;
        Some(self.index.kinds[row])
    }

    /// Microseconds since the Unix epoch, if the trace has a clock.
    pub fn time_us(&self, moment: u64) -> Option<u64> {
        Some(self.index.clock?.0.saturating_add(self.elapsed_us(moment)?))
    }

    /// The stretch that has `moment` or is the last before it, and the count of its events by then.
    fn find(&self, moment: u64) -> (usize, usize) {
        let stretches = &self.history.stretches;
        let place = stretches.partition_point(|it| it.first_ordinal <= moment).saturating_sub(1);
        let count = moment.saturating_sub(stretches[place].first_ordinal);
        (place, count.min(stretches[place].events.len() as u64) as usize)
    }

    /// The nearest moment whose events were kept.
    fn kept(&self, moment: u64) -> u64 {
        let (place, count) = self.find(moment);
        self.history.stretches[place].first_ordinal.saturating_add(count as u64)
    }
}
