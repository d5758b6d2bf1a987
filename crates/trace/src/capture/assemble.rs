use super::decode::Decoder;
use super::{DeviceRecord, Record, StepRecord};
use crate::{
    Block, Collected, Device, DeviceTrace, Event, Frame, FrameId, Interner, Label, Lane, LaneId,
    MAX_STACK_DEPTH, Outcome, Segment, StackId, Start, State, Steps, Stretch, StringId, Trace,
};

/// Builds a trace from streams of records, given oldest first.
#[derive(Default)]
pub struct Assembler {
    pub trace: Trace,
    /// Set by the record that ends the recording.
    pub outcome: Option<Outcome>,
    /// Whether a record referred to something undefined.
    pub inconsistent: bool,
    /// Whether a step that the user marked has been seen.
    manual_steps: bool,
}

/// What the records of one stretch have defined, in the trace's own handles.
struct Scope<'a> {
    strings: Vec<StringId>,
    frames: Vec<FrameId>,
    /// Each with its depth.
    stacks: Vec<(StackId, usize)>,
    /// Each device introduced, and whether its history simply carries on from the stretch before.
    introduced: Vec<(Device, bool)>,
    selected: Option<Selection>,
    /// All that have been selected.
    routes: Interner<(Device, Lane)>,
    stats: Vec<(Option<Device>, &'a str, u64)>,
}

#[derive(Clone, Copy)]
struct Selection {
    /// The index in `Trace::devices`.
    slot: usize,
    lane: LaneId,
    carries_on: bool,
}

impl Scope<'_> {
    fn new() -> Self {
        Self {
            strings: vec![StringId::default()],
            frames: Vec::new(),
            stacks: vec![(StackId::EMPTY, 0)],
            introduced: Vec::new(),
            selected: None,
            routes: Interner::default(),
            stats: Vec::new(),
        }
    }

    #[inline]
    fn stack(&self, local: StackId) -> Option<StackId> {
        self.stacks.get(local.0 as usize).map(|it| it.0)
    }
}

impl Assembler {
    /// Adds a stretch or a digest, and then the `staged` events, each with its route. What a digest
    /// repeats of its stretch is ignored.
    pub fn add(&mut self, bytes: &[u8], staged: impl IntoIterator<Item = (u8, Event)>) {
        let mut scope = Scope::new();
        let mut records = Decoder::new(bytes);
        let mut whole = records.all(|record| self.record(&mut scope, record).is_some());
        // Routes are numbered by their selections, so they cannot be followed if one was skipped.
        if whole && !records.has_unknown_routes {
            whole = staged.into_iter().all(|it| self.staged(&mut scope, it).is_some());
        }
        self.inconsistent |= !whole;
    }

    fn staged(&mut self, scope: &mut Scope<'_>, (route, event): (u8, Event)) -> Option<()> {
        let &(device, lane) = scope.routes.get_index(route.into())?;
        self.record(scope, Record::Select(device, lane))?;
        self.record(scope, Record::Event(event))
    }

    #[inline(always)]
    fn record<'a>(&mut self, scope: &mut Scope<'a>, record: Record<'a>) -> Option<()> {
        let trace = &mut self.trace;
        match record {
            Record::Event(event) => {
                let Selection { slot, lane, .. } = scope.selected?;
                let event = Event { stack: scope.stack(event.stack)?, lane, ..event };
                trace.devices[slot].stretches.last_mut()?.events.push(event);
            }
            Record::Begin { .. } => *scope = Scope::new(),
            Record::String(text) => scope.strings.push(trace.stacks.intern_string(text)),
            Record::Frame(frame) => {
                let text = |local: StringId| scope.strings.get(local.0 as usize).copied();
                let (file, name) = (text(frame.file)?, text(frame.name)?);
                let frame = Frame { file, name, scope: text(frame.scope)?, ..frame };
                scope.frames.push(trace.stacks.intern_frame(frame));
            }
            Record::Stack(caller, frame) => {
                let frame = *scope.frames.get(frame.0 as usize)?;
                let (caller, depth) = *scope.stacks.get(caller.0 as usize)?;
                let fits = depth < MAX_STACK_DEPTH;
                scope.stacks.push((
                    if fits { trace.stacks.push(caller, frame) } else { caller },
                    depth + 1,
                ));
            }
            Record::Device(record) => {
                let carries_on = self.introduce(record)?;
                scope.introduced.retain(|&(device, _)| device != record.device);
                scope.introduced.push((record.device, carries_on));
                scope.selected = None;
            }
            Record::Select(device, lane) => {
                let &(_, carries_on) = scope.introduced.iter().find(|it| it.0 == device)?;
                let slot = trace.devices.iter().position(|it| it.device == device)?;
                scope.routes.insert((device, lane));
                let lane = trace.lanes.intern(lane);
                scope.selected = Some(Selection { slot, lane, carries_on });
            }
            Record::Block(address, block) => {
                let selected = scope.selected?;
                let block =
                    Block { stack: scope.stack(block.stack)?, lane: selected.lane, ..block };
                if let Some(state) = self.start_state(selected) {
                    state.blocks.insert(address, block);
                }
            }
            Record::Segment(address, segment) => {
                let selected = scope.selected?;
                if let Some(state) = self.start_state(selected) {
                    state.segments.insert(address, Segment { lane: selected.lane, ..segment });
                }
            }
            Record::Stat(device, name, value) => scope.stats.push((device, name, value)),
            Record::Step(step) => {
                self.step(step, &scope.stats);
                scope.stats.clear();
            }
            Record::GcPause(pause) => {
                let last = trace.gc_pauses.last();
                if last.is_none_or(|last| pause.start_us > last.start_us) {
                    trace.gc_pauses.push(pause);
                }
            }
            Record::Fact(device, key, value) => {
                _ = trace.facts.insert((device, key.into()), value.into())
            }
            Record::Collected(device, cycle) => {
                let history = trace.devices.iter_mut().find(|it| it.device == device)?;
                let ordinal = history.stretches.last()?.end_ordinal();
                history.collected.push(Collected { ordinal, cycle });
            }
            Record::Label(device, address, role, text) => {
                let history = trace.devices.iter_mut().find(|it| it.device == device)?;
                let ordinal = history.stretches.last()?.end_ordinal();
                history.labels.push(Label { ordinal, address, role, text: text.to_owned() });
            }
            Record::End(outcome) => self.outcome = Some(outcome),
        }
        Some(())
    }

    /// Tells whether the device's history carries on with no gap, and starts a stretch if not.
    fn introduce(&mut self, record: DeviceRecord) -> Option<bool> {
        let DeviceRecord { device, simulated, totals, usage } = record;
        let devices = &mut self.trace.devices;
        let slot = devices.binary_search_by_key(&device, |it| it.device).unwrap_or_else(|slot| {
            let (start, stretches) = (Start::Whole, Vec::new());
            devices.insert(
                slot,
                DeviceTrace {
                    device,
                    simulated,
                    start,
                    earlier: totals,
                    stretches,
                    collected: Vec::new(),
                    labels: Vec::new(),
                },
            );
            slot
        });
        let history = &mut devices[slot];
        let end = history.stretches.last().map(Stretch::end_ordinal);
        if end.is_some_and(|end| end > totals.events) {
            return None;
        }
        history.earlier = totals;
        let carries_on = end == Some(totals.events);
        if !carries_on {
            let start = State { usage, ..State::default() };
            let first_ordinal = totals.events;
            history.stretches.push(Stretch { first_ordinal, start, ..Stretch::default() });
        }
        Some(carries_on)
    }

    /// The state being listed, unless the events before already imply it.
    fn start_state(&mut self, selected: Selection) -> Option<&mut State> {
        let stretch = self.trace.devices[selected.slot].stretches.last_mut()?;
        (!selected.carries_on).then_some(&mut stretch.start)
    }

    fn step(&mut self, step: StepRecord, stats: &[(Option<Device>, &str, u64)]) {
        let steps = &mut self.trace.steps;
        if step.manual && !self.manual_steps {
            self.manual_steps = true;
            *steps = Steps::default();
        }
        if step.manual == self.manual_steps && step.number > steps.count() {
            steps.push(step.number, step.time_us);
            stats.iter().for_each(|&(device, name, value)| steps.set(device, name, value));
        }
    }
}
