//! The viewer's queries about any range or moment of a trace. The cost of an answer depends on the
//! number of pixels asked for, not on the length of the trace. No query opens a file.
//!
//! A moment is a count of a device's events.

mod allocations;
mod axis;
mod bands;
mod block;
mod flame;
mod layer_tree;
mod levels;
mod locate;
mod moment;
mod scene_index;
mod search;
mod segments;
mod window;

use std::collections::BTreeMap;
use std::sync::OnceLock;

pub use allocations::NewBlock;
pub use axis::Axis;
pub use bands::{Band, Stacking};
pub use block::{BlockDetails, Stack};
pub use flame::{Flame, FlameNode};
pub use layer_tree::LayerNode;
pub use locate::{Place, Target};
use memgauge_trace::{DeviceTrace, FrameId, StackId, Trace};
pub use moment::{Filter, Moment, StackShare};
use scene_index::SceneIndex;
pub use segments::SegmentMap;
use serde::Serialize;
pub use window::{Allocation, Span, Window};

use crate::answers::summary::{Detail, Summary};
use crate::index::device::{ProcessIndex, StackIndex};
use crate::index::site::Sites;
pub use crate::index::step_bounds::StepEnd;

/// A trace, with an index of each device that has been asked about.
pub struct Explorer {
    trace: Trace,
    indexes: Vec<OnceLock<SceneIndex>>,
}

/// One device of an [`Explorer`].
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    /// The whole trace.
    pub trace: &'a Trace,
    /// The device's history.
    pub history: &'a DeviceTrace,
    index: &'a SceneIndex,
}

impl Explorer {
    /// Each device is indexed when it is first asked for.
    pub fn new(trace: Trace) -> Self {
        Self { indexes: trace.devices.iter().map(|_| OnceLock::new()).collect(), trace }
    }

    /// Summarises a trace and indexes all of its devices. The two share most of their work.
    pub fn with_summary(trace: Trace, detail: Detail) -> (Summary, Self) {
        let (summary, indexes) = {
            let stacks = StackIndex::new(&trace, detail.code);
            let process = ProcessIndex::new(&stacks);
            let summary = Summary::of_index(&process, detail);
            (
                summary,
                process.devices.into_iter().map(|index| SceneIndex::of(index).into()).collect(),
            )
        };
        (summary, Self { trace, indexes })
    }

    /// The trace.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The device that PyTorch calls `name`.
    pub fn scene(&self, name: &str) -> Option<Scene<'_>> {
        self.trace.devices.iter().position(|it| it.device.to_string() == name).map(|it| self.at(it))
    }

    /// A function that gives the frame of a stack's site.
    pub fn sites(&self) -> impl Fn(StackId) -> Option<FrameId> {
        let sites = Sites::new(&self.trace, false);
        move |stack| sites.frames(stack).site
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
            index: self.indexes[place].get_or_init(|| SceneIndex::new(trace, history)),
        }
    }
}

/// The facts about a device that every picture needs.
#[derive(Debug, Clone, Serialize)]
pub struct Outline {
    /// The number of moments, which is the length of [`Axis::Events`].
    pub moments: u64,
    /// The length of [`Axis::Time`], if the trace has a clock.
    pub duration_us: Option<u64>,
    /// The first moment with the most requested bytes.
    pub peak: u64,
    /// The moment of the last failed request.
    pub oom: Option<u64>,
    /// Whether the device has a caching allocator, and so segments.
    pub caches: bool,
    /// The device's size, if it is known.
    pub capacity_bytes: Option<u64>,
    /// Whether all kinds are inferred from stacks and lifetimes.
    pub kinds_inferred: bool,
    /// Whether the steps were inferred from the allocations.
    pub steps_inferred: bool,
    /// Whether the trace knows the job's modules.
    pub has_layers: bool,
    /// The short name of each file whose own name is not enough.
    pub short_files: BTreeMap<String, String>,
}

impl Scene<'_> {
    /// The facts that every picture of this device needs.
    pub fn outline(&self) -> Outline {
        let (index, sites) = (self.index, Sites::new(self.trace, false));
        let renamed = (sites.short_files().iter())
            .filter(|&(file, &short)| file.rsplit(['/', '\\']).next() != Some(short));
        Outline {
            short_files: renamed.map(|(&file, &short)| (file.into(), short.into())).collect(),
            moments: self.history.event_count().saturating_add(1),
            duration_us: index.clock.map(|clock| clock.last_us - clock.first_us + 1),
            peak: index.peak,
            oom: index.ooms.last().copied(),
            caches: self.history.device.has_caching_allocator(),
            capacity_bytes: index.capacity,
            kinds_inferred: index.kinds_inferred,
            steps_inferred: index.steps_inferred,
            has_layers: !index.layers.is_empty(),
        }
    }

    /// The end of each finished step.
    pub fn steps(&self) -> &[StepEnd] {
        &self.index.steps
    }

    /// The step that `moment` is in. After the last finished step, that is the unfinished one.
    pub fn step(&self, moment: u64) -> Option<u64> {
        self.index.step(moment)
    }

    /// Each span of one phase, with its first and its last moment.
    pub fn phases(&self) -> impl Iterator<Item = (&'static str, u64, u64)> {
        self.index.phases.iter().map(|span| (span.phase.name(), span.first, span.last))
    }

    /// The moments of failed requests.
    pub fn ooms(&self) -> &[u64] {
        &self.index.ooms
    }

    /// The time of `moment` in microseconds since the Unix epoch, if the trace has a clock.
    pub fn time_us(&self, moment: u64) -> Option<u64> {
        Some(self.index.clock?.first_us.saturating_add(self.elapsed_us(moment)?))
    }

    /// The last stretch that starts at or before `moment`, and how many of its events precede `moment`.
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
