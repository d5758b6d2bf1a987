//! One open recording: a capture, and what it takes to turn a hook's few words into its events.

use std::io;
use std::path::PathBuf;

use foldhash::HashMap;
use memgauge_trace::{Action, Block, Device, Event, GcPause, Outcome, Rank, StackId, State, Usage};

use crate::native::{Interpreter, Walker};
use crate::warn_once;
use crate::writer::{Settings, Writer};

/// How to record.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where and how to write.
    pub settings: Settings,
    /// Whether to make the file only when there is a first tensor or step to put in it. Launchers
    /// and compile workers import torch too, and should leave nothing behind.
    pub lazy: bool,
}

/// Where a recording stands after a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepResult {
    /// How many steps have finished.
    pub number: u64,
    /// The CPU's bytes now.
    pub cpu_usage: Usage,
    /// The most that they have been.
    pub cpu_peak: Usage,
}

pub struct Recording {
    /// Set until the file is made.
    pending: Option<Settings>,
    writer: Option<Writer>,
    walker: Walker,
    /// Steps are counted even if the file could not be made, as the job may be meant to stop at one.
    steps: u64,
    manual_steps: bool,
}

impl Recording {
    pub fn new(options: Options, live: &[(u64, u64)]) -> io::Result<Self> {
        let (pending, writer) = if options.lazy && live.is_empty() {
            (Some(options.settings), None)
        } else {
            let mut writer = create(options.settings)?;
            if !live.is_empty() {
                writer.add_device(Device::CPU, false, inherited(live));
            }
            (None, Some(writer))
        };
        Ok(Self { pending, writer, walker: Walker::default(), steps: 0, manual_steps: false })
    }

    #[inline]
    fn open(&mut self) {
        if let Some(settings) = self.pending.take() {
            let folder = settings.folder.clone();
            match create(settings) {
                Ok(writer) => self.writer = Some(writer),
                Err(error) => warn_once(&format!(
                    "cannot write a capture in {}: {error}; this process is not recorded",
                    folder.display()
                )),
            }
        }
    }

    #[inline]
    pub fn cpu_event(
        &mut self,
        interpreter: Option<&Interpreter>,
        action: Action,
        address: u64,
        size: u64,
        time_us: u64,
    ) {
        if action != Action::FreeCompleted {
            self.open();
        }
        let Some(writer) = &mut self.writer else { return };
        // A free comes with no size. An allocation at a live address means that its free went by a
        // way that we do not hear, such as a library loaded after the hooks were set.
        if let Some(block) = writer.state(Device::CPU).and_then(|it| it.blocks.get(&address)) {
            writer.event(Device::CPU, event(Action::FreeCompleted, address, block.size, time_us));
        }
        if action != Action::FreeCompleted {
            let stack = interpreter.map(|it| self.walker.stack(it, writer)).unwrap_or_default();
            writer.event(Device::CPU, Event { stack, ..event(action, address, size, time_us) });
        }
    }

    pub fn count_cpu_tensors(&mut self, live: &[(u64, u64)], time_us: u64) {
        let mut new: HashMap<u64, u64> = live.iter().copied().collect();
        let known = self.writer.as_ref().and_then(|writer| writer.state(Device::CPU));
        let mut gone = Vec::new();
        for (&address, block) in known.iter().flat_map(|state| &state.blocks) {
            if new.get(&address) == Some(&block.size) {
                new.remove(&address);
            } else {
                gone.push(address);
            }
        }
        for address in gone {
            self.cpu_event(None, Action::FreeCompleted, address, 0, time_us);
        }
        for (address, size) in new {
            self.cpu_event(None, Action::Alloc, address, size, time_us);
        }
    }

    /// `None` for an inferred step once the user marks them.
    pub fn step(&mut self, manual: bool, time_us: u64) -> Option<StepResult> {
        if self.manual_steps && !manual {
            return None;
        }
        self.steps = if manual == self.manual_steps { self.steps + 1 } else { 1 };
        self.manual_steps = manual;
        let number = self.steps;
        self.open();
        let cpu = self.writer.as_mut().and_then(|writer| {
            writer.step(memgauge_trace::capture::StepRecord { number, time_us, manual });
            Some((writer.state(Device::CPU)?.usage, writer.totals(Device::CPU)?.peak))
        });
        let (cpu_usage, cpu_peak) = cpu.unwrap_or_default();
        Some(StepResult { number, cpu_usage, cpu_peak })
    }

    pub fn gc_pause(&mut self, pause: GcPause) {
        if let Some(writer) = &mut self.writer {
            writer.gc_pause(pause);
        }
    }

    pub fn set_rank(&mut self, rank: Rank) {
        if let Some(settings) = &mut self.pending {
            settings.rank = Some(rank);
        }
        if let Some(writer) = &self.writer {
            writer.set_rank(rank);
        }
    }

    pub fn forget_code(&mut self, address: usize) {
        self.walker.forget(address);
    }

    pub fn close(self, outcome: Outcome) -> Option<PathBuf> {
        self.writer.map(|writer| writer.close(outcome))
    }

    pub fn abandon(self) {
        if let Some(writer) = self.writer {
            writer.abandon();
        }
    }
}

/// Only a process that makes a file warns of what will be missing from it.
#[cold]
fn create(settings: Settings) -> io::Result<Writer> {
    let missing = settings.metadata.missing.join(" ");
    let writer = Writer::create(settings)?;
    if !missing.is_empty() {
        warn_once(&missing);
    }
    Ok(writer)
}

#[inline]
fn event(action: Action, address: u64, size: u64, time_us: u64) -> Event {
    Event { action, address, size, stack: StackId::EMPTY, lane: Default::default(), time_us }
}

fn inherited(live: &[(u64, u64)]) -> State {
    let mut state = State::default();
    let distinct: HashMap<u64, u64> = live.iter().copied().collect();
    for (address, size) in distinct {
        state.apply(Device::CPU, event(Action::Alloc, address, size, 0));
    }
    state.blocks.values_mut().for_each(|block| *block = Block { inherited: true, ..*block });
    state
}
