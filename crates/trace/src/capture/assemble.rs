use super::decode::{Decoder, DecoderState};
use super::definitions::Definitions;
use super::{DeviceRecord, Position, Record, StepRecord};
use crate::{
    Block, BlockNote, Call, CallStart, Collected, Device, DeviceTrace, Event, Interner, Keeper,
    Label, Lane, LaneId, Note, Outcome, Segment, State, StepCounter, StepEffect, Steps, Stretch,
    Trace,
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
    step_counter: StepCounter,
}

/// What a reader must remember within one stretch.
#[derive(Default)]
struct StretchScope {
    definitions: Definitions,
    /// Each device that the stretch has introduced, and whether its history continues from the
    /// previous stretch without a gap.
    introduced: Vec<(Device, bool)>,
    selected: Option<Selection>,
    /// The distinct pairs of device and lane that have been selected. A staged event's route is an
    /// index into this set.
    routes: Interner<(Device, Lane)>,
    /// The statistics of the next step. Each name is an index into `stat_names`.
    stats: Vec<(Option<Device>, usize, u64)>,
    stat_names: Interner<Box<str>>,
}

/// A stretch whose records arrive a few at a time.
#[derive(Default)]
pub struct OpenStretch {
    scope: StretchScope,
    decoder: DecoderState,
    /// The position in the recorder's stream after the records that have been added.
    position: Position,
}

impl OpenStretch {
    /// Whether all records up to `committed` have been added. Offsets wrap.
    pub fn has_reached(&self, committed: Position) -> bool {
        self.position.offset.wrapping_sub(committed.offset).cast_signed() >= 0
    }
}

#[derive(Clone, Copy)]
struct Selection {
    /// The index in `Trace::devices`.
    device_index: usize,
    lane: LaneId,
    is_continuous: bool,
}

impl Assembler {
    /// Adds a stretch or a digest, and then the `staged` events, each with its route. Records in a
    /// digest that were already read from its stretch are ignored.
    pub fn add(&mut self, bytes: &[u8], staged: impl IntoIterator<Item = (u8, Event)>) {
        let mut scope = StretchScope::default();
        let mut records = Decoder::new(bytes);
        let mut is_consistent = self.add_all(&mut scope, &mut records).is_some();
        // Routes are numbered by their selections, so they cannot be followed if one was skipped.
        if is_consistent && !records.state.has_unknown_routes {
            is_consistent =
                staged.into_iter().all(|entry| self.add_staged(&mut scope, entry).is_some());
        }
        self.inconsistent |= !is_consistent;
    }

    fn add_all(&mut self, scope: &mut StretchScope, records: &mut Decoder<'_>) -> Option<()> {
        while let Some(record) = records.next() {
            self.add_record(scope, record)?;
            if let Some(Selection { device_index, lane, .. }) = scope.selected {
                let events = &mut self.trace.devices[device_index].stretches.last_mut()?.events;
                while let Some(event) = records.next_event() {
                    let (stack, details) = scope.definitions.resolve(event.stack, event.details)?;
                    events.push(Event { stack, details, lane, ..event });
                }
            }
        }
        Some(())
    }

    /// Adds the records that are whole, and removes them from `bytes`.
    pub fn add_whole_records(&mut self, open: &mut OpenStretch, bytes: &mut Vec<u8>) {
        let (mut records, mut used) = (Decoder::resume(bytes, open.decoder), 0);
        while let Some(record) = records.next() {
            if let Record::Begin { position, .. } = record {
                open.position = position;
            }
            self.inconsistent |= self.add_record(&mut open.scope, record).is_none();
            (open.decoder, used) = (records.state, bytes.len() - records.bytes_left());
        }
        open.position = open.position.after(&bytes[..used]);
        bytes.drain(..used);
    }

    fn add_staged(&mut self, scope: &mut StretchScope, (route, event): (u8, Event)) -> Option<()> {
        let &(device, lane) = scope.routes.get_index(route.into())?;
        self.add_record(scope, Record::Select(device, lane))?;
        self.add_record(scope, Record::Event(event))
    }

    #[inline(always)]
    fn add_record(&mut self, scope: &mut StretchScope, record: Record<'_>) -> Option<()> {
        let trace = &mut self.trace;
        match record {
            Record::Event(event) => {
                let Selection { device_index, lane, .. } = scope.selected?;
                let (stack, details) = scope.definitions.resolve(event.stack, event.details)?;
                let event = Event { stack, details, lane, ..event };
                trace.devices[device_index].stretches.last_mut()?.events.push(event);
            }
            Record::Begin { .. } => *scope = StretchScope::default(),
            Record::String(_)
            | Record::Frame(_)
            | Record::Stack(..)
            | Record::Shape(_)
            | Record::Layer(..)
            | Record::Context(_) => scope.definitions.add(record, trace)?,
            Record::Module(id, json) => {
                trace.modules.extend(serde_json::from_str(json).map(|module| (id, module)));
            }
            Record::Call(call) => {
                self.add_call(Call { stack: scope.definitions.stack(call.stack)?, ..call });
            }
            Record::CallFlags(number, flags) => {
                if let Ok(row) = trace.calls.binary_search_by_key(&number, |call| call.number) {
                    trace.calls[row].flags = trace.calls[row].flags.with(flags, true);
                }
            }
            Record::Tensor(device, address, module, shape) => {
                let shape = scope.definitions.shape(shape)?;
                self.add_note(device, address, Note::Tensor { module, shape })?;
            }
            Record::Keeper(device, address, link, root, path) => {
                let keeper = Keeper { path: path.to_owned(), link, root };
                self.add_note(device, address, Note::Keeper(keeper))?;
            }
            Record::Device(record) => {
                let is_continuous = self.introduce(record)?;
                scope.introduced.retain(|&(device, _)| device != record.device);
                scope.introduced.push((record.device, is_continuous));
                scope.selected = None;
            }
            Record::Select(device, lane) => {
                let &(_, is_continuous) =
                    scope.introduced.iter().find(|&&(introduced, _)| introduced == device)?;
                let device_index = trace.devices.iter().position(|it| it.device == device)?;
                scope.routes.insert((device, lane));
                let lane = trace.lanes.intern(lane);
                scope.selected = Some(Selection { device_index, lane, is_continuous });
            }
            Record::Block(address, block) => {
                let selected = scope.selected?;
                let (stack, details) = scope.definitions.resolve(block.stack, block.details)?;
                let block = Block { stack, details, lane: selected.lane, ..block };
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
            Record::Stat(device, name, value) => {
                let names = &mut scope.stat_names;
                let name =
                    names.get_index_of(name).unwrap_or_else(|| names.insert_full(name.into()).0);
                scope.stats.push((device, name, value));
            }
            Record::Step(step) => {
                self.add_step(step, scope);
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

    fn add_call(&mut self, call: Call) {
        let Trace { calls, devices, .. } = &mut self.trace;
        if calls.last().is_some_and(|latest| latest.number >= call.number) {
            return;
        }
        for history in devices {
            let ordinal = history.stretches.last().map_or(0, Stretch::end_ordinal);
            // A device that was idle during the previous call need not list that call.
            history.call_starts.pop_if(|previous| previous.ordinal == ordinal);
            history.call_starts.push(CallStart { ordinal, call: calls.len() });
        }
        calls.push(call);
    }

    fn add_note(&mut self, device: Device, address: u64, note: Note) -> Option<()> {
        let history = self.trace.devices.iter_mut().find(|it| it.device == device)?;
        let ordinal = history.stretches.last()?.end_ordinal();
        history.notes.push(BlockNote { ordinal, address, note });
        Some(())
    }

    /// Returns whether the device's history continues without a gap. If it does not, this starts a
    /// new stretch.
    fn introduce(&mut self, record: DeviceRecord) -> Option<bool> {
        let DeviceRecord { device, simulated, totals, usage } = record;
        let devices = &mut self.trace.devices;
        let device_index =
            devices.binary_search_by_key(&device, |it| it.device).unwrap_or_else(|device_index| {
                // A device may come into use in the middle of a call.
                let call = self.trace.calls.len().checked_sub(1);
                let call_starts =
                    Vec::from_iter(call.map(|call| CallStart { ordinal: totals.events, call }));
                let history = DeviceTrace { simulated, call_starts, ..DeviceTrace::new(device) };
                devices.insert(device_index, history);
                device_index
            });
        let history = &mut devices[device_index];
        let end = history.stretches.last().map(Stretch::end_ordinal);
        if end.is_some_and(|end| end > totals.events) {
            return None;
        }
        history.earlier = totals;
        let is_continuous = end == Some(totals.events);
        if !is_continuous {
            let start = State { usage, ..State::default() };
            let first_ordinal = totals.events;
            history.stretches.push(Stretch { first_ordinal, start, ..Stretch::default() });
        }
        Some(is_continuous)
    }

    /// The state that `Block` and `Segment` records add to. It is `None` if the history has no gap,
    /// because the earlier events already give that state.
    fn start_state(&mut self, selected: Selection) -> Option<&mut State> {
        let stretch = self.trace.devices[selected.device_index].stretches.last_mut()?;
        (!selected.is_continuous).then_some(&mut stretch.start)
    }

    fn add_step(&mut self, step: StepRecord, scope: &StretchScope) {
        let steps = &mut self.trace.steps;
        match self.step_counter.end_step(step.manual) {
            StepEffect::Ignored => return,
            StepEffect::Restarts => *steps = Steps::default(),
            StepEffect::Continues => {}
        }
        // A size cap drops steps, so each has the number that the recorder gave it.
        if step.number > steps.count() {
            steps.push(step.number, step.time_us);
            for &(device, name, value) in &scope.stats {
                steps.set(device, &scope.stat_names[name], value);
            }
        }
    }
}
