//! What the viewer's queries need of one device. It is worked out once.

use std::sync::Mutex;

use memgauge_trace::{CallFlags, DeviceTrace, LayerId, ModuleId, Trace};

use super::bands::{self, Band};
use super::levels::Levels;
use super::search::Matches;
use crate::index::device::{DeviceIndex, StackIndex};
use crate::index::kinds::Kind;
use crate::index::layers::Layers;
use crate::index::lifetimes::Lifetime;
use crate::index::live_blocks::LiveBlock;
use crate::index::phases::PhaseSpan;
use crate::index::shapes::BlockShape;
use crate::index::stack_roles::Phase;
use crate::index::step_bounds::{self, StepEnd};

pub struct SceneIndex {
    pub lifetimes: Vec<Lifetime>,
    /// The kind of each block, in the order of `lifetimes`.
    pub kinds: Vec<Kind>,
    /// The same for what else a capture knows of each block. It is empty for a snapshot.
    pub explanations: Vec<Explanation>,
    pub layers: Layers,
    /// The band of each block under each [`super::Stacking`].
    pub bands: Vec<[u8; 2]>,
    /// The legend of each [`super::Stacking`], from the bottom up.
    pub legends: [Vec<Band>; 2],
    /// The levels of each stretch.
    pub levels: Vec<Levels>,
    pub steps: Vec<StepEnd>,
    pub steps_inferred: bool,
    pub phases: Vec<PhaseSpan>,
    /// The moment of the peak.
    pub peak: u64,
    /// The moments of the failed requests.
    pub ooms: Vec<u64>,
    pub clock: Option<Clock>,
    pub capacity: Option<u64>,
    pub kinds_inferred: bool,
    /// The result of the latest search.
    pub matches: Mutex<Matches>,
}

/// What explains one block.
#[derive(Clone, Copy)]
pub struct Explanation {
    pub module: Option<ModuleId>,
    pub shape: Option<BlockShape>,
    pub phase: Phase,
    pub is_recomputed: bool,
    /// The flags of the outermost call of a module, if the block was allocated in one.
    pub call: Option<CallFlags>,
}

/// The times of the first and the last event.
#[derive(Clone, Copy)]
pub struct Clock {
    pub first_us: u64,
    pub last_us: u64,
}

impl SceneIndex {
    pub fn new(trace: &Trace, history: &DeviceTrace) -> Self {
        let stacks = StackIndex::new(trace, false);
        Self::of(DeviceIndex::new(&stacks, history))
    }

    pub fn of(index: DeviceIndex<'_>) -> Self {
        let (trace, history) = (index.trace, index.history);
        let explain = |block: &Lifetime| {
            let (phase, context) = (index.phase(block), trace.contexts.get(block.details.context));
            let is_in_call = context.layer != LayerId::default() && phase != Phase::Backward;
            Explanation {
                module: index.module_of(block),
                shape: index.shape_of(block),
                phase,
                is_recomputed: index.roles.of(block.stack).recomputes,
                call: index.calls.at(block.from).filter(|_| is_in_call).map(|(call, _)| call.flags),
            }
        };
        let peak = index.usage.highest.moment(history);
        let lifetimes = &index.lifetimes;
        let site_of_block: Vec<_> =
            lifetimes.iter().map(|it| index.sites.frames(it.stack).site).collect();
        let (chosen, kinds): (_, Vec<_>) = crate::index::both(
            history,
            || bands::choose_sites(lifetimes, &site_of_block, peak),
            || lifetimes.iter().map(|block| index.kind(block)).collect(),
        );
        let ((levels, bands), explanations) = crate::index::both(
            history,
            || {
                let bands = bands::assign(&chosen, &site_of_block, &kinds);
                (Levels::of(history, lifetimes, &bands), bands)
            },
            || trace.capture().map(|_| lifetimes.iter().map(explain).collect()).unwrap_or_default(),
        );
        let legends = bands::legends(index.sites, &chosen, &bands);

        // A capture still knows its steps where it has dropped their events.
        let marked = step_bounds::marked_ends(trace, history).filter(|_| trace.capture().is_some());
        let mut times = history.stretches.iter().flat_map(|it| it.events.times_us()).copied();
        let clock = times.next().zip(times.next_back());
        let clock = clock.map(|(first_us, last_us)| Clock { first_us, last_us });
        Self {
            levels,
            explanations,
            layers: index.layers.clone(),
            matches: Mutex::default(),
            ooms: index.usage.failures.clone(),
            capacity: index.capacity(),
            kinds_inferred: index.infers_kinds(),
            steps_inferred: index.steps.inferred,
            steps: marked.unwrap_or(index.steps.ends),
            lifetimes: index.lifetimes,
            phases: index.phases.all,
            kinds,
            bands,
            legends,
            peak,
            clock: clock.filter(|clock| 0 < clock.first_us && clock.first_us < clock.last_us),
        }
    }

    /// The block in this row of `lifetimes`, with what the pictures need to know of it.
    pub fn block(&self, row: usize) -> LiveBlock {
        let explanation = self.explanations.get(row);
        LiveBlock {
            lifetime: self.lifetimes[row],
            kind: self.kinds[row],
            phase: explanation.map(|it| it.phase),
            module: None,
            layer: explanation.and_then(|it| self.layers.get(&it.module?)).cloned(),
            shape: explanation.and_then(|it| it.shape),
            is_recomputed: explanation.is_some_and(|it| it.is_recomputed),
            keeper: None,
        }
    }

    /// The step that `moment` is in. After the last finished step, that is the unfinished one.
    pub fn step(&self, moment: u64) -> Option<u64> {
        let unfinished = self.steps.last()?.number.saturating_add(1);
        Some(self.steps.get(self.step_row(moment)).map_or(unfinished, |end| end.number))
    }

    /// The rows of the finished steps that have a moment from `first` to `last`.
    pub fn step_rows(&self, first: u64, last: u64) -> std::ops::Range<usize> {
        self.step_row(first)..self.steps.len().min(self.step_row(last) + 1)
    }

    fn step_row(&self, moment: u64) -> usize {
        self.steps.partition_point(|end| end.moment < moment)
    }
}
