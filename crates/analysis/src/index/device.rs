//! The index of one process, and of each of its devices.

use std::cell::{OnceCell, RefCell};

use foldhash::{HashMap, HashSet};
use memgauge_trace::{
    Device, DeviceTrace, FrameId, Label, LayerId, ModuleId, Rerun, ShapeId, StackId, Trace, fact,
    stat,
};

use super::calls::Calls;
use super::cursor::Cursor;
use super::garbage::Garbage;
use super::growth::Growth;
use super::holders::{self, Holder};
use super::labels::{LabelledKinds, Notes};
use super::layers::{self, Layers};
use super::lifetimes::{self, Lifetime};
use super::phases::{self, PhaseSpans};
use super::site::{Owner, Site, Sites};
use super::stack_roles::{Phase, StackRoles};
use super::step_bounds::StepBounds;
use super::usage::{FailedRequest, UsageScan};

/// What the devices of one trace share: the site and the role of each stack.
pub struct StackIndex<'a> {
    pub trace: &'a Trace,
    pub sites: Sites<'a>,
    pub roles: StackRoles<'a>,
    pub layers: Layers,
}

impl<'a> StackIndex<'a> {
    /// With `with_code`, sites get the text of their lines from the source files.
    pub fn new(trace: &'a Trace, with_code: bool) -> Self {
        Self {
            trace,
            sites: Sites::new(trace, with_code),
            roles: StackRoles::new(trace),
            layers: layers::of(trace),
        }
    }
}

/// One process, with all of its devices.
pub struct ProcessIndex<'a> {
    pub trace: &'a Trace,
    pub devices: Vec<DeviceIndex<'a>>,
}

impl<'a> ProcessIndex<'a> {
    pub fn new(stacks: &'a StackIndex<'a>) -> Self {
        let devices = stacks.trace.devices.iter().map(|history| DeviceIndex::new(stacks, history));
        Self { trace: stacks.trace, devices: devices.collect() }
    }

    /// The requested bytes when the history ends, on the device that has most, and their largest
    /// holder.
    pub fn live_at_end(&self) -> Option<(u64, Option<Holder>)> {
        let index = self.devices.iter().max_by_key(|index| index.usage.at_end.requested)?;
        let live = index.live_at(index.usage.end.moment(index.history));
        let bytes = index.usage.at_end.requested;
        Some((bytes, holders::by_line(&live, Some(bytes), index.sites).into_iter().next()))
    }
}

/// One device of a trace, with all that a detector needs to know about it.
pub struct DeviceIndex<'a> {
    pub trace: &'a Trace,
    pub history: &'a DeviceTrace,
    pub sites: &'a Sites<'a>,
    pub roles: &'a StackRoles<'a>,
    pub layers: &'a Layers,
    pub calls: Calls<'a>,
    pub notes: Notes<'a>,
    pub usage: UsageScan,
    pub lifetimes: Vec<Lifetime>,
    pub phases: PhaseSpans,
    pub steps: StepBounds,
    /// Each label of the capture, with the block that it describes.
    pub labels: Vec<(&'a Label, Lifetime)>,
    pub(super) labelled_kinds: LabelledKinds<'a>,
    pub(super) gathered_shapes: OnceCell<HashMap<u64, ShapeId>>,
    pub(super) scratch_cursor: Cursor,
    named_modules: RefCell<HashMap<LayerId, Option<ModuleId>>>,
    garbage: OnceCell<Garbage>,
    growth: OnceCell<Growth>,
}

impl<'a> DeviceIndex<'a> {
    pub fn new(stacks: &'a StackIndex<'a>, history: &'a DeviceTrace) -> Self {
        let StackIndex { trace, sites, roles, layers } = stacks;
        let steps = &trace.steps;
        let (usage, lifetimes) =
            super::both(history, || UsageScan::of(history, steps), || lifetimes::of(history));
        let caught_failure = usage.last_failure.filter(|failure| failure.survived);
        let calls = Calls::of(trace, history, caught_failure.map(|it| it.position.moment(history)));
        let phases =
            PhaseSpans::of(&lifetimes, |it| phases::phase_of(it, roles, &trace.contexts, &calls));
        let labels =
            lifetimes::match_blocks(&history.labels, &lifetimes, |it| (it.address, it.ordinal));
        Self {
            trace,
            history,
            sites,
            roles,
            layers,
            notes: Notes::of(&history.notes, &lifetimes),
            usage,
            steps: StepBounds::of(trace, history, &lifetimes, &phases, roles, &calls),
            labelled_kinds: LabelledKinds::of(trace, &labels, &lifetimes, &phases, roles),
            calls,
            gathered_shapes: OnceCell::new(),
            lifetimes,
            phases,
            labels,
            scratch_cursor: Cursor::default(),
            named_modules: RefCell::default(),
            garbage: OnceCell::new(),
            growth: OnceCell::new(),
        }
    }

    pub fn device(&self) -> Device {
        self.history.device
    }

    /// The phase in which a block was allocated.
    pub fn phase(&self, block: &Lifetime) -> Phase {
        phases::phase_of(block, self.roles, &self.trace.contexts, &self.calls)
    }

    /// The result of [`Trace::named_module`], which is worked out once for each layer.
    pub fn named_module(&self, layer: LayerId) -> Option<ModuleId> {
        *self
            .named_modules
            .borrow_mut()
            .entry(layer)
            .or_insert_with(|| self.trace.named_module(layer))
    }

    /// The line at which to turn autograd off for a call of inference. Training may share the line of
    /// the call itself, so this is the innermost of the user's lines that no training call passes through.
    pub fn site_apart_from_training(&self, call: StackId) -> Option<Site> {
        let stacks = &self.trace.stacks;
        let training = self.calls.iter().filter(|&(.., is_inference)| !is_inference);
        let training: HashSet<_> = training.map(|(_, call, _)| call.stack).collect();
        let shared: HashSet<_> = training.into_iter().flat_map(|it| stacks.walk(it)).collect();
        let site = self.sites.frames(call).site?;
        let is_own =
            |frame: &FrameId| self.sites.owner(*frame) == Owner::User && !shared.contains(frame);
        let outer = shared.contains(&site).then(|| stacks.walk(call).find(is_own)).flatten();
        Some(self.sites.describe(outer.unwrap_or(site)))
    }

    /// The blocks that only reference cycles kept alive.
    pub fn garbage(&self) -> &Garbage {
        self.garbage.get_or_init(|| Garbage::of(self))
    }

    /// The stacks whose live bytes grow from step to step.
    pub fn growth(&self) -> &Growth {
        self.growth.get_or_init(|| Growth::of(self))
    }

    /// The number of finished steps, whether they were marked or inferred.
    pub fn step_count(&self) -> u64 {
        match self.steps.inferred && !self.steps.are_iterations {
            true => self.steps.ends.len() as u64,
            false => self.trace.steps.count(),
        }
    }

    /// The latest value of one of the device's statistics.
    pub fn latest(&self, statistic: &str) -> Option<u64> {
        self.trace.steps.series(Some(self.device()), statistic)?.values.last().copied()
    }

    /// What the device needed when the dry run was repeated with no limit.
    pub fn rerun(&self) -> Option<&'a Rerun> {
        self.find_rerun(false)
    }

    /// The same, for the run that also made other guesses.
    pub fn rerun_with_other_guesses(&self) -> Option<&'a Rerun> {
        self.find_rerun(true)
    }

    fn find_rerun(&self, has_other_guesses: bool) -> Option<&'a Rerun> {
        let mut reruns = self.trace.reruns.iter().filter(|_| self.history.simulated);
        let wanted = (self.device().index, has_other_guesses);
        reruns.find(|rerun| (rerun.device_index, rerun.has_other_guesses) == wanted)
    }

    /// The failed request that ended the job, if there is one.
    pub fn fatal_failure(&self) -> Option<FailedRequest> {
        self.usage.last_failure.filter(|failure| !failure.survived)
    }

    /// Whether a forward or a backward pass allocated on this device.
    pub fn ran_a_model(&self) -> bool {
        let phases = [Phase::Forward, Phase::Inference, Phase::Backward];
        phases.iter().any(|&phase| self.phases.next(phase, 0).is_some())
    }

    /// The size of the device, if the trace has it.
    pub fn capacity(&self) -> Option<u64> {
        self.trace.fact(Some(self.device()), fact::CAPACITY)?.parse().ok()
    }

    /// The bytes that a simulated device set aside for the CUDA context and NCCL.
    pub fn overhead(&self) -> Option<u64> {
        self.trace.fact(None, fact::OVERHEAD)?.parse().ok()
    }

    pub fn headroom(&self) -> Option<u64> {
        headroom(self.trace, self.device(), self.usage.peak.reserved)
    }
}

/// How much more the allocator could have held at its peak. On the CPU, this is the memory that the
/// host had left at the last step.
pub fn headroom(trace: &Trace, device: Device, peak_reserved: u64) -> Option<u64> {
    let latest = |owner, name| trace.steps.series(owner, name)?.values.last().copied();
    if !device.has_caching_allocator() {
        return Some(
            latest(None, stat::HOST_LIMIT)?.saturating_sub(latest(None, stat::HOST_USED)?),
        );
    }
    let number = |owner, key| trace.fact(owner, key)?.parse::<u64>().ok();
    let overhead = number(None, fact::OVERHEAD).unwrap_or(0);
    let by_capacity = || Some(number(Some(device), fact::CAPACITY)?.saturating_sub(overhead));
    Some(latest(Some(device), stat::LIMIT).or_else(by_capacity)?.saturating_sub(peak_reserved))
}
