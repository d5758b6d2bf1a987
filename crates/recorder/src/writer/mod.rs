//! Writes a capture.
//!
//! The caller's thread encodes each record into a ring that is mapped onto the file, so a record is
//! safe from SIGKILL once its call returns. A thread of the writer's compresses the ring into pages.
//!
//! Every so often a new stretch begins. It lists what is live and defines its stacks afresh, so it
//! can be read alone. That lets old stretches go under the size cap, and keeps our tables small.

mod drain;
mod file;
mod guarded;
mod log;
mod pages;
mod ring;
mod tracked;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

pub use file::Settings;
use foldhash::HashMap;
use log::Log;
use memgauge_trace::capture::{Record, StepRecord};
use memgauge_trace::{
    Device, Event, GcPause, LaneId, Lanes, Outcome, Rank, StackId, Stacks, State, Totals, Usage,
    stat,
};
use tracked::Tracked;

/// A stretch may add this many stack nodes, and so may its list of live blocks.
const MAX_NODES: usize = 60_000;

/// Shorter pauses outlive their stretch only as part of their step's total.
const LONG_PAUSE_US: u64 = 1000;

/// One capture being written.
pub struct Writer {
    log: Log,
    stacks: Stacks,
    lanes: Lanes,
    devices: Vec<Tracked>,
    selected: Option<(Device, LaneId)>,
    /// Each stretch repeats these.
    facts: BTreeMap<(Option<Device>, String), String>,
    /// The log's length and the count of stack nodes once the stretch had listed what is live.
    after_listing: (u64, usize),
    /// Microseconds of collection in this step, and in all.
    gc_us: (u64, u64),
}

impl Writer {
    /// A writer whose file is made by [`Self::open`], or else when it first has a device or a step.
    ///
    /// If the file cannot be made or written, it warns, and goes on keeping count.
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            log: Log::new(settings)?,
            stacks: Stacks::default(),
            lanes: Lanes::default(),
            devices: Vec::new(),
            selected: None,
            facts: BTreeMap::new(),
            after_listing: (0, 0),
            gc_us: (0, 0),
        })
    }

    /// Makes the file now. Not for a hook, as it may wait for long.
    pub fn open(&mut self) {
        self.open_from(false);
    }

    fn open_from(&mut self, in_hook: bool) {
        if self.log.is_idle() {
            self.log.open(in_hook);
            self.write_facts();
        }
    }

    fn write_facts(&mut self) {
        for ((device, key), value) in &self.facts {
            self.log.write(Record::Fact(*device, key, value));
        }
    }

    /// Records a fact about a device or the process. That alone does not make the file.
    pub fn set_fact(&mut self, device: Option<Device>, key: &str, value: &str) {
        let before = self.facts.insert((device, key.to_owned()), value.to_owned());
        if before.as_deref() != Some(value) {
            self.log.write(Record::Fact(device, key, value));
        }
    }

    /// The file, once there is one.
    pub fn path(&self) -> Option<&Path> {
        self.log.path()
    }

    /// The table for the stack of the next event. Its handles last as long as [`Self::stretch`].
    #[inline]
    pub fn stacks(&mut self) -> &mut Stacks {
        &mut self.stacks
    }

    /// The table for the lanes of events.
    #[inline]
    pub fn lanes(&mut self) -> &mut Lanes {
        &mut self.lanes
    }

    /// The number of the stretch being written.
    #[inline]
    pub fn stretch(&self) -> u32 {
        self.log.stretch()
    }

    /// What is live on a device that has been seen.
    #[inline]
    pub fn state(&mut self, device: Device) -> Option<&State> {
        self.slot(device).map(|slot| &*self.devices[slot].state())
    }

    /// The bytes in use on a device that has been seen.
    #[inline]
    pub fn usage(&self, device: Device) -> Option<Usage> {
        self.slot(device).map(|slot| self.devices[slot].now.usage)
    }

    /// The devices that have been seen.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.devices.iter().map(|it| it.now.device)
    }

    /// The figures so far of a device that has been seen.
    pub fn totals(&self, device: Device) -> Option<Totals> {
        self.slot(device).map(|slot| self.devices[slot].now.totals)
    }

    #[inline]
    fn slot(&self, device: Device) -> Option<usize> {
        self.devices.iter().position(|it| it.now.device == device)
    }

    /// Starts a device's history from `state`. If it has a history, that has a gap here.
    #[cold]
    pub fn add_device(&mut self, device: Device, simulated: bool, state: State) {
        self.open_from(true);
        let (slot, stretch) = (self.slot(device), self.stretch());
        match slot {
            Some(slot) => self.devices[slot].skip_to(state, stretch),
            None => self.devices.push(Tracked::new(device, simulated, state, stretch)),
        }
        self.list(slot.unwrap_or(self.devices.len() - 1), None);
    }

    /// Records an event.
    #[inline(always)]
    pub fn event(&mut self, device: Device, event: Event) {
        let slot = self.slot(device).unwrap_or_else(|| {
            self.add_device(device, false, State::default());
            self.devices.len() - 1
        });
        self.write_in(device, event.lane, event.stack, Record::Event(event));
        self.devices[slot].note(event, self.log.stretch());
        self.rotate_past(self.log.stretch_budget());
    }

    /// Records the end of a step, with each device's figures for it.
    pub fn step(&mut self, step: StepRecord) {
        self.open_from(true);
        let first = step.number == 1;
        for tracked in &mut self.devices {
            for (name, value) in tracked.end_step(first) {
                self.log.write_lasting(Record::Stat(Some(tracked.now.device), name, value));
            }
        }
        let in_step = std::mem::take(&mut self.gc_us.0);
        let gc_us = if first { self.gc_us.1 } else { in_step };
        self.log.write_lasting(Record::Stat(None, stat::GC_PAUSE_US, gc_us));
        self.log.write_lasting(Record::Step(step));
        // Ending a little early keeps steps whole.
        self.rotate_past(self.log.stretch_budget() / 4 * 3);
    }

    /// Records a run of Python's collector.
    pub fn gc_pause(&mut self, pause: GcPause) {
        if self.log.is_idle() {
            return;
        }
        self.gc_us = (self.gc_us.0 + pause.duration_us, self.gc_us.1 + pause.duration_us);
        if pause.duration_us >= LONG_PAUSE_US {
            self.log.write_lasting(Record::GcPause(pause));
        } else {
            self.log.write(Record::GcPause(pause));
        }
        self.rotate_past(self.log.stretch_budget());
    }

    /// Records the process's rank.
    pub fn set_rank(&self, rank: Rank) {
        self.log.set_rank(rank);
    }

    /// Finishes the file, and gives its path.
    pub fn close(mut self, outcome: Outcome) -> Option<PathBuf> {
        if self.log.wait_out_stall() {
            self.rotate();
        }
        self.log.write(Record::End(outcome));
        self.log.close()
    }

    /// Lets go of the file without touching it. For a forked child, where our thread does not exist.
    pub fn abandon(self) {
        self.log.abandon();
    }

    /// Writes a record that needs its stack defined and its lane selected.
    #[inline(always)]
    fn write_in(&mut self, device: Device, lane: LaneId, stack: StackId, record: Record<'_>) {
        if stack != StackId::EMPTY {
            self.log.define(&self.stacks);
        }
        if self.selected != Some((device, lane)) {
            self.selected = Some((device, lane));
            self.log.write(Record::Select(device, self.lanes.get(lane)));
        }
        self.log.write_inline(record);
    }

    #[inline(always)]
    fn rotate_past(&mut self, budget: u64) {
        let (len, nodes) = self.after_listing;
        if self.log.stretch_len() - len > budget
            || self.stacks.node_count() - nodes > MAX_NODES
            || self.log.stall_is_over()
        {
            self.rotate();
        }
    }

    #[cold]
    fn rotate(&mut self) {
        let by_kind = |kind: usize| self.devices.iter().filter_map(move |it| it.landmarks[kind]);
        self.log.next_stretch((0..3).flat_map(by_kind).collect());
        self.write_facts();
        let old = std::mem::take(&mut self.stacks);
        for slot in 0..self.devices.len() {
            self.list(slot, Some(&old));
        }
        self.after_listing = (self.log.stretch_len(), self.stacks.node_count());
    }

    /// Introduces a device to the stretch with as much of its state as fits, the largest blocks
    /// first. Their stacks move over from `old`, if they are not in the current table.
    fn list(&mut self, slot: usize, old: Option<&Stacks>) {
        let device = self.devices[slot].now.device;
        let mut state = std::mem::take(self.devices[slot].state());
        self.log.write(Record::Device(self.devices[slot].now));
        self.selected = None;

        let share = self.devices.len();
        let end = self.log.stretch_len() + self.log.stretch_budget() / share as u64;
        let max_nodes = self.stacks.node_count() + MAX_NODES / share;
        for (address, segment) in state.segments.iter() {
            if self.log.stretch_len() < end {
                self.write_in(
                    device,
                    segment.lane,
                    StackId::EMPTY,
                    Record::Segment(address, segment),
                );
            }
        }
        let mut blocks: Vec<_> = state.blocks.iter_mut().collect();
        blocks.sort_unstable_by_key(|(address, block)| (Reverse(block.size), **address));
        let mut moved = HashMap::default();
        for (&address, block) in blocks {
            let fits = self.log.stretch_len() < end;
            if let Some(old) = old {
                let stack = block.stack;
                block.stack = if fits && self.stacks.node_count() < max_nodes {
                    *moved.entry(stack).or_insert_with(|| self.stacks.import(old, stack))
                } else {
                    moved.get(&stack).copied().unwrap_or_default()
                };
            }
            if fits {
                self.write_in(device, block.lane, block.stack, Record::Block(address, *block));
            }
        }
        *self.devices[slot].state() = state;
    }
}
