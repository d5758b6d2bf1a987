//! One open recording: a capture, and what it takes to turn a hook's few words into its events.

use std::io;
use std::path::PathBuf;

use foldhash::HashMap;
use memgauge_trace::capture::StepRecord;
use memgauge_trace::{Action, Block, Device, Event, Outcome, StackId, State, Usage};

use crate::Feed;
use crate::native::Walker;
use crate::stacks::StackSource;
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
    /// The accelerator with the highest peak, if any has had memory.
    pub accelerator: Option<Device>,
}

pub struct Recording {
    pub writer: Writer,
    pub walker: Walker,
    pub feeds: Vec<Feed>,
    steps: u64,
    manual_steps: bool,
}

impl Recording {
    pub fn new(options: Options, live: &[(u64, u64)]) -> io::Result<Self> {
        let mut writer = Writer::new(options.settings)?;
        if !options.lazy || !live.is_empty() {
            writer.open();
        }
        if !live.is_empty() {
            writer.add_device(Device::CPU, false, inherited(live));
        }
        Ok(Self {
            writer,
            walker: Walker::default(),
            feeds: Vec::new(),
            steps: 0,
            manual_steps: false,
        })
    }

    #[inline]
    pub fn cpu_event(&mut self, source: Option<&mut StackSource>, event: Event) {
        let writer = &mut self.writer;
        // A free comes with no size. An allocation at a live address means that its free went by a
        // way that we do not hear, such as a library loaded after the hooks were set.
        if let Some(block) =
            writer.state(Device::CPU).and_then(|it| it.blocks.get(&event.address)).copied()
        {
            writer.event(
                Device::CPU,
                Event { action: Action::FreeCompleted, size: block.size, ..event },
            );
        }
        if event.action != Action::FreeCompleted {
            let stack = source.map(|it| it.stack(&mut self.walker, writer)).unwrap_or_default();
            writer.event(Device::CPU, Event { stack, ..event });
        }
    }

    pub fn count_cpu_tensors(&mut self, live: &[(u64, u64)], time_us: u64) {
        let mut new: HashMap<u64, u64> = live.iter().copied().collect();
        let mut gone = Vec::new();
        for (&address, block) in
            self.writer.state(Device::CPU).iter().flat_map(|state| &state.blocks)
        {
            if new.get(&address) == Some(&block.size) {
                new.remove(&address);
            } else {
                gone.push(address);
            }
        }
        for address in gone {
            self.cpu_event(None, bare_event(Action::FreeCompleted, address, 0, time_us));
        }
        for (address, size) in new {
            self.cpu_event(None, bare_event(Action::Alloc, address, size, time_us));
        }
    }

    /// `None` for an inferred step once the user marks them.
    pub fn step(&mut self, manual: bool, time_us: u64) -> Option<StepResult> {
        if self.manual_steps && !manual {
            return None;
        }
        self.steps = if manual == self.manual_steps { self.steps + 1 } else { 1 };
        self.manual_steps = manual;
        self.writer.step(StepRecord { number: self.steps, time_us, manual });
        Some(StepResult {
            number: self.steps,
            cpu_usage: self.writer.usage(Device::CPU).unwrap_or_default(),
            cpu_peak: self.writer.totals(Device::CPU).unwrap_or_default().peak,
            accelerator: self
                .writer
                .devices()
                .filter(|it| it.caches())
                .max_by_key(|&it| self.writer.totals(it).map(|it| it.peak.requested)),
        })
    }

    pub fn close(self, outcome: Outcome) -> Option<PathBuf> {
        self.writer.close(outcome)
    }
}

/// An event with no stack, in the default lane.
#[inline]
pub fn bare_event(action: Action, address: u64, size: u64, time_us: u64) -> Event {
    Event { action, address, size, stack: StackId::EMPTY, lane: Default::default(), time_us }
}

fn inherited(live: &[(u64, u64)]) -> State {
    let mut state = State::default();
    let distinct: HashMap<u64, u64> = live.iter().copied().collect();
    for (address, size) in distinct {
        state.apply(Device::CPU, bare_event(Action::Alloc, address, size, 0));
    }
    state.blocks.values_mut().for_each(|block| *block = Block { inherited: true, ..*block });
    state
}
