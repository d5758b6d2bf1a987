use std::collections::BTreeMap;

use crate::{
    BlockNote, Call, CallStart, Contexts, Device, Events, Exits, GcPause, Lanes, LayerId, Metadata,
    Module, ModuleId, Rank, Rerun, Stacks, State, Steps, Usage, coded_enum,
};

/// The keys of [`Trace::facts`].
pub mod fact {
    /// A device's product name.
    pub const NAME: &str = "name";
    /// A device's total memory, in bytes.
    pub const CAPACITY: &str = "capacity";
    /// An NVIDIA GPU's major and minor compute capability, its multiprocessors and the bytes of its
    /// L2 cache, like `9 0 132 52428800`.
    pub const PROPERTIES: &str = "properties";
    /// The bytes that a simulated device set aside for what is not simulated.
    pub const OVERHEAD: &str = "overhead";
    /// The text of `PYTORCH_ALLOC_CONF`, or of its older names.
    pub const ALLOCATOR_SETTINGS: &str = "allocator_settings";
    /// The environment variable that those settings came from, or nothing if none was set.
    pub const ALLOCATOR_VARIABLE: &str = "allocator_variable";
    /// The most that a device's allocator was allowed to hold when a request last failed.
    pub const ALLOWED_AT_FAILURE: &str = "allowed_at_failure";
    /// The rank's place on each axis of the device mesh, like `pp=0/2 dp=3/4`.
    pub const MESH: &str = "mesh";
    /// The prefix of the key for the name of a notebook's cell, like `In[3]`. Its file follows.
    pub const CELL_PREFIX: &str = "cell/";
    /// The prefix of the key for the code of a line in a cell. Its file, a colon and its number follow.
    pub const CELL_LINE_PREFIX: &str = "cell_line/";
    /// The interval at which memgauge ran the collector: `auto` or a number of steps.
    pub const GC: &str = "gc";
    /// The prefix of the key for a description of a reference cycle. The cycle's number, from 1,
    /// follows.
    pub const CYCLE_PREFIX: &str = "cycle/";
    /// The prefix of the key for a description of a variable that keeps gaining tensors. The
    /// variable's number follows.
    pub const HOLDER_PREFIX: &str = "holder/";
    /// The prefix of the key for the maximum length of that holder, which is empty if it has none.
    pub const MAX_LEN_PREFIX: &str = "max_len/";
    /// The attribute of a data loader's dataset that has the most Python objects.
    pub const DATASET_CONTAINER: &str = "dataset_container";
    /// It is set if one of memgauge's callbacks has called `gc.collect()`.
    pub const OWN_COLLECTIONS: &str = "own_collections";
    /// The reason why events are missing. It is set if a peak may be among the missing events.
    pub const GAP: &str = "gap";
    /// A [`TrainingSetup`](crate::TrainingSetup) as JSON.
    pub const TRAINING_SETUP: &str = "training_setup";
    /// It is `1` if a dry run played this rank only to see whether it differs from rank 0.
    pub const CONTROL_RANK: &str = "control_rank";
    /// The prefix of the key for a [`Guess`](crate::Guess) as JSON. Its number, from 0, follows.
    pub const GUESS_PREFIX: &str = "guess/";
    /// The prefix of the key for an [`Estimate`](crate::Estimate).
    pub const ESTIMATE_PREFIX: &str = "estimate/";
    /// The prefix of the key for the origins of the lines of a generated file, as JSON. The file's
    /// name and the number of the part follow.
    pub const GENERATED_PREFIX: &str = "generated/";
    /// The prefix of the key for a sentence that the report should show.
    pub const NOTE_PREFIX: &str = "note/";
}

/// One process's memory.
#[derive(Debug, Clone, Default)]
pub struct Trace {
    /// Where it came from.
    pub origin: Origin,
    /// The process's rank in a distributed job, if the file gives it.
    pub rank: Option<Rank>,
    /// The stacks that events and blocks refer to.
    pub stacks: Stacks,
    /// The shapes, layers and contexts that they refer to.
    pub contexts: Contexts,
    /// The modules whose names are known.
    pub modules: BTreeMap<ModuleId, Module>,
    /// The outermost calls of modules, oldest first.
    pub calls: Vec<Call>,
    /// The streams and pools that events and blocks refer to.
    pub lanes: Lanes,
    /// The devices that had memory, in order.
    pub devices: Vec<DeviceTrace>,
    /// Finished steps.
    pub steps: Steps,
    /// Runs of Python's collector, oldest first.
    pub gc_pauses: Vec<GcPause>,
    /// Keys and values that describe a device or the process. See [`fact`].
    pub facts: BTreeMap<(Option<Device>, String), String>,
    /// For a dry run that ran out of memory, what each device needed when it had no limit.
    pub reruns: Vec<Rerun>,
    /// The capture of that run, if it was kept. [`Self::unlimited_run`] reads it.
    pub unlimited_capture: Vec<u8>,
}

impl Trace {
    /// For a dry run that ran out of memory, the same job with no limit, if that ran to its end.
    pub fn unlimited_run(&self) -> Option<Self> {
        let trace =
            crate::capture::read(&self.unlimited_capture[..], |_| Default::default()).ok()?;
        trace.is_complete().then_some(trace)
    }

    /// Whether this is a capture whose job ran to its end, or to its limit of steps.
    pub fn is_complete(&self) -> bool {
        self.capture().is_some_and(|capture| {
            matches!(capture.ending, Ending::Closed(Outcome::Finished | Outcome::StepLimit))
        })
    }

    /// Drops all that grows with the history, except the totals and at least the latest `steps` steps.
    pub(crate) fn keep_only_figures(&mut self, steps: usize) {
        self.steps.keep_latest(steps);
        self.gc_pauses.clear();
        self.calls.clear();
        for history in &mut self.devices {
            let (device, simulated, events) =
                (history.device, history.simulated, history.event_count());
            let (mut usage, mut peak) = (Usage::default(), history.earlier.peak);
            for stretch in &history.stretches {
                usage = stretch.start.usage;
                for event in stretch.events.iter() {
                    usage.apply(device, event);
                    peak = peak.max(usage);
                }
            }
            let start = State { usage, ..State::default() };
            let stretches =
                vec![Stretch { first_ordinal: events, start, events: Events::default() }];
            let earlier = Totals { events, peak };
            *history = DeviceTrace { simulated, earlier, stretches, ..DeviceTrace::new(device) };
        }
    }

    /// Looks up a value in [`Self::facts`].
    pub fn fact(&self, device: Option<Device>, key: &str) -> Option<&str> {
        self.facts.get(&(device, key.to_owned())).map(String::as_str)
    }

    /// The innermost module of a layer that is part of a model. A module that a `forward` builds for
    /// one use is not, and may have no name at all, so its caller stands for it.
    pub fn named_module(&self, layer: LayerId) -> Option<ModuleId> {
        let named =
            || self.contexts.modules(layer).filter_map(|id| Some((id, self.modules.get(&id)?)));
        named()
            .find(|(_, module)| module.model_number > 0)
            .or_else(|| named().next())
            .map(|(id, _)| id)
    }

    /// Information about the capture file. It is `None` for a snapshot.
    pub fn capture(&self) -> Option<&CaptureInfo> {
        match &self.origin {
            Origin::Capture(info) => Some(info),
            Origin::Snapshot => None,
        }
    }
}

/// The kind of file that a trace was read from.
#[derive(Debug, Clone, Default)]
pub enum Origin {
    /// A snapshot that PyTorch wrote.
    #[default]
    Snapshot,
    /// A capture that memgauge wrote.
    Capture(Box<CaptureInfo>),
}

/// The state of a capture as a file.
#[derive(Debug, Clone)]
pub struct CaptureInfo {
    /// The recorded process.
    pub metadata: Metadata,
    /// How the file ends.
    pub ending: Ending,
    /// How the process and its job ended, as far as anyone saw.
    pub exits: Exits,
    /// Whether the writer dropped history to stay under its size cap.
    pub capped: bool,
    /// Whether part of the file fails its checksum or cannot be decoded.
    pub damaged: bool,
}

/// How a capture ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The recorder closed it.
    Closed(Outcome),
    /// The recorder still has it open.
    Running,
    /// The process died without closing it.
    Abrupt,
    /// It is a copy of a capture that was not closed. The process may have died or may have gone on.
    Unfinished,
    /// The recorder gave up because it could not write, and the job went on.
    WriteFailed,
    /// The file is shorter than the recorder left it.
    Cut,
}

coded_enum! {
    /// Why a recording was closed.
    pub enum Outcome {
        /// The recorded code came to its end.
        Finished = 0,
        /// It raised an exception.
        Raised = 1,
        /// It reached the number of steps that was asked for.
        StepLimit = 2,
        /// It was interrupted, as by Ctrl-C.
        Interrupted = 3,
        /// The recorder had stopped some time before, and the job went on.
        GaveUp = 4,
        /// A later release closed it, for a reason that this one does not know. It is never written.
        Unknown = 255,
    }
}

/// How a device's history begins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Start {
    /// The history begins where the recording began. Nothing is missing from its start.
    #[default]
    Whole,
    /// The history frees blocks that it never allocated: either recording began late or entries
    /// were lost.
    Unclear,
    /// PyTorch's ring buffer is known to have dropped entries.
    Wrapped,
}

/// Figures over a whole recording, including the parts whose events were not kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// The number of events.
    pub events: u64,
    /// The peaks of requested and of reserved bytes. They may be from different moments.
    pub peak: Usage,
}

/// One device's history.
#[derive(Debug, Clone)]
pub struct DeviceTrace {
    /// Which device.
    pub device: Device,
    /// Whether the device was simulated.
    pub simulated: bool,
    /// How the history begins.
    pub start: Start,
    /// What the recorder had counted when the latest stretch began.
    pub earlier: Totals,
    /// The history that was kept, oldest first. There is at least one stretch.
    pub stretches: Vec<Stretch>,
    /// The frees that Python's collector caused, oldest first.
    pub collected: Vec<Collected>,
    /// The roles of some blocks, as found from the job's Python objects, oldest first.
    pub labels: Vec<Label>,
    /// Other facts about some blocks, from the same objects, oldest first.
    pub notes: Vec<BlockNote>,
    /// Where each outermost call of a module begins, oldest first.
    pub call_starts: Vec<CallStart>,
}

coded_enum! {
    /// What a labelled block is.
    pub enum Role {
        /// A parameter. The label's text names its module.
        Parameter = 0,
        /// The gradient of a parameter.
        Gradient = 1,
        /// An optimizer's state for a parameter.
        OptimizerState = 2,
        /// A tensor in a holder that keeps growing. The label's text is the number of the holder's
        /// fact.
        Held = 3,
    }
}

/// The role of the block that was live at an address.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    /// How many events the device had before it.
    pub ordinal: u64,
    /// The block's address.
    pub address: u64,
    /// What the block is used for.
    pub role: Role,
    /// See [`Role`].
    pub text: String,
}

/// Reference cycles that hold fewer bytes than this are neither looked for nor reported.
pub const MIN_CYCLE_BYTES: u64 = 64 << 10;

/// A free that Python's collector caused. Only a reference cycle had kept the block alive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Collected {
    /// How many events the device had before it.
    pub ordinal: u64,
    /// The number of the cycle's fact, or 0 if the cycle is unknown.
    pub cycle: u8,
}

impl DeviceTrace {
    /// A real device with a whole history, to which the caller must add a stretch.
    pub fn new(device: Device) -> Self {
        Self {
            device,
            simulated: false,
            start: Start::Whole,
            earlier: Totals::default(),
            stretches: Vec::new(),
            collected: Vec::new(),
            labels: Vec::new(),
            notes: Vec::new(),
            call_starts: Vec::new(),
        }
    }

    /// The number of events, including those that were not kept.
    pub fn event_count(&self) -> u64 {
        self.stretches.last().map_or(0, Stretch::end_ordinal).max(self.earlier.events)
    }

    /// The number of events that were kept.
    pub fn kept_event_count(&self) -> u64 {
        self.stretches.iter().map(|stretch| stretch.events.len() as u64).sum()
    }

    /// Keeps only the latest `count` events. Earlier events are applied to the starting state.
    pub fn keep_latest(&mut self, count: u64) {
        let mut surplus = self.kept_event_count().saturating_sub(count) as usize;
        while self.stretches.len() > 1 && surplus >= self.stretches[0].events.len().max(1) {
            surplus -= self.stretches.remove(0).events.len();
        }
        if let Some(first) = self.stretches.first_mut().filter(|_| surplus > 0) {
            *first = Stretch {
                first_ordinal: first.first_ordinal + surplus as u64,
                start: first.state_after(self.device, surplus),
                events: first.events.iter().skip(surplus).collect(),
            };
        }
    }
}

/// Events with no gap among them, and the state that they start from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stretch {
    /// How many events the device had before these.
    pub first_ordinal: u64,
    /// What was live before the first event.
    pub start: State,
    /// The events.
    pub events: Events,
}

impl Stretch {
    /// The device's count of events at the end of this stretch.
    pub fn end_ordinal(&self) -> u64 {
        self.first_ordinal.saturating_add(self.events.len() as u64)
    }

    /// What was live on `device` after the first `count` events.
    pub fn state_after(&self, device: Device, count: usize) -> State {
        let mut state = self.start.clone();
        self.events.iter().take(count).for_each(|event| state.apply(device, event));
        state
    }
}
