//! When Python's collector runs, once its automatic runs are off.
//!
//! Ranks share nothing but their count of steps. Each planned collection falls on a multiple of an
//! interval, and an interval that adapts is a power of two, so ranks pause together even where they
//! choose differently.

mod pace;
#[cfg(test)]
mod tests;

use pace::Pace;

/// How far memory may grow before a collection, unless the user says.
pub const DEFAULT_BUDGET: &str = "512MiB";

/// By then the first steps have imported, compiled and allocated what they need.
pub const AUTO_WARM_UP: u64 = 3;

/// After so many futile deep collections, growth is taken to be real.
const MAX_SLACK: u64 = 16;

/// The interval between planned collections.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Every {
    /// Chosen from what is measured, with the heap frozen.
    Auto,
    /// So many steps, 1 or more.
    Steps(u64),
}

impl std::str::FromStr for Every {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().parse() {
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Ok(steps @ 1..=0x7fff_ffff_ffff_ffff) => Ok(Self::Steps(steps)),
            _ => Err("it must be `auto`, or a whole number of steps, 1 or more"),
        }
    }
}

impl std::fmt::Display for Every {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Steps(steps) => steps.fmt(f),
        }
    }
}

/// What the user asked for.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    /// The interval.
    pub every: Every,
    /// For so many steps the collector is left as it is.
    pub warm_up: u64,
    /// The interval in validation steps, if there is one.
    pub validation_every: Option<u64>,
    /// The bytes by which any figure of [`Memory`] may grow.
    pub budget: Option<u64>,
    /// Whether survivors are frozen, so that ordinary collections pass them over.
    pub freezes: bool,
}

/// Bytes in use between two steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    /// Resident and private to the process. A free need not lower it.
    pub process: u64,
    /// In tensors on the CPU, and on accelerators.
    pub tensors: [u64; 2],
}

impl Memory {
    /// The most by which any figure exceeds the other's.
    fn above(self, other: Self) -> u64 {
        let tensors = [0, 1].map(|at| self.tensors[at].saturating_sub(other.tensors[at]));
        tensors.into_iter().fold(self.process.saturating_sub(other.process), u64::max)
    }

    fn max(self, other: Self) -> Self {
        let tensors = [0, 1].map(|at| self.tensors[at].max(other.tensors[at]));
        Self { process: self.process.max(other.process), tensors }
    }
}

/// Why a collection is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Its step has come.
    Planned,
    /// The job is at a natural pause.
    Asked,
    /// Memory has passed the budget. Free memory should go back to the system afterwards.
    Pressure,
    /// It follows another, to measure what one costs with no garbage.
    Probe,
}

/// A collection that is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Order {
    /// Whether to thaw the heap first, and freeze it afterwards if the plan says so.
    pub deep: bool,
    /// Why.
    pub cause: Cause,
}

/// The state machine. Tell it of each step, then carry out what is [`Self::due`] until nothing is.
#[derive(Debug, Clone)]
pub struct Schedule {
    plan: Plan,
    pace: Pace,
    due: Option<Order>,
    steps: u64,
    validation_steps: u64,
    /// Steps of either kind since the last collection.
    since: u64,
    frozen: bool,
    /// The latest reading.
    now: Memory,
    /// What the budget is counted from, once there has been a step.
    mark: Option<Memory>,
    /// Whether the process's mark waits for the next step, which takes back what was returned.
    trimmed: bool,
    /// The most that a deep collection has left, and by how many budgets memory must pass it.
    ceiling: (Memory, u64),
}

impl Schedule {
    /// One before its first step.
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            pace: Pace::default(),
            due: None,
            steps: 0,
            validation_steps: 0,
            since: 0,
            frozen: false,
            now: Memory::default(),
            mark: None,
            trimmed: false,
            ceiling: (Memory::default(), 1),
        }
    }

    /// Whether the warm-up is over, so that automatic collection should be off.
    pub fn is_warm(&self) -> bool {
        self.steps >= self.plan.warm_up
    }

    /// The steps between planned collections.
    pub fn interval(&self) -> u64 {
        match self.plan.every {
            Every::Auto => self.pace.interval,
            Every::Steps(steps) => steps,
        }
    }

    /// The step that all ranks call `number` has ended, and took `elapsed_us` without collections.
    pub fn step(&mut self, number: u64, elapsed_us: u64, memory: Memory) {
        self.steps += 1;
        self.pace.note_step(elapsed_us);
        if !self.is_warm() {
            return;
        }
        if self.plan.freezes && (!self.frozen || self.pace.wants_deep(number)) {
            self.order(true, Cause::Planned);
        } else if number.is_multiple_of(self.interval()) {
            self.order(false, Cause::Planned);
        }
        self.watch(memory);
    }

    /// A step of validation has ended.
    pub fn validation_step(&mut self, memory: Memory) {
        self.validation_steps += 1;
        if self.plan.validation_every.is_some_and(|it| self.validation_steps.is_multiple_of(it)) {
            self.order(false, Cause::Asked);
        }
        if self.is_warm() {
            self.watch(memory);
        }
    }

    /// Has a deep collection fall due.
    pub fn ask_for_deep(&mut self, memory: Memory) {
        self.now = memory;
        self.order(true, Cause::Asked);
    }

    fn watch(&mut self, memory: Memory) {
        (self.now, self.since) = (memory, self.since + 1);
        let mark = self.mark.get_or_insert(memory);
        if std::mem::take(&mut self.trimmed) {
            mark.process = mark.process.max(memory.process);
        }
        if self.plan.budget.is_some_and(|budget| memory.above(*mark) > budget) {
            self.order(false, Cause::Pressure);
        }
    }

    fn order(&mut self, deep: bool, cause: Cause) {
        let waiting = self.due.unwrap_or(Order { deep, cause });
        let cause = if waiting.cause == Cause::Pressure { waiting.cause } else { cause };
        self.due = Some(Order { deep: deep || waiting.deep, cause });
    }

    /// What to do now. It stays due until it is [`Self::done`], however long it must wait.
    pub fn due(&self) -> Option<Order> {
        self.due
    }

    /// Whether a deep collection should end by freezing its survivors.
    pub fn freezes(&self) -> bool {
        self.plan.freezes && self.is_warm()
    }

    /// What was due took `pause_us`, and left `memory`.
    pub fn done(&mut self, pause_us: u64, memory: Memory) {
        let Some(Order { deep, cause }) = self.due.take() else { return };
        let (steps, freed) = (std::mem::take(&mut self.since), self.now.above(memory));
        let budget = self.plan.budget.unwrap_or(u64::MAX);
        self.now = memory;
        self.move_mark(cause, memory);
        if deep {
            let (ceiling, slack) = self.ceiling;
            self.ceiling = match cause {
                Cause::Pressure if freed < budget / 4 => {
                    (ceiling.max(memory), MAX_SLACK.min(slack * 2))
                }
                _ => (memory, 1),
            };
            self.frozen = self.freezes();
            self.pace.note_deep(pause_us);
        } else if self.frozen
            && memory.above(self.ceiling.0) > budget.saturating_mul(self.ceiling.1)
        {
            // What is left may be garbage that was frozen while it lived.
            self.order(true, Cause::Pressure);
        } else if cause == Cause::Probe {
            self.pace.note_probe(pause_us);
        } else if self.plan.every == Every::Auto && steps > 0 {
            self.pace.adapt(steps, pause_us, freed, budget);
            if self.pace.wants_probe(self.steps, pause_us) {
                self.order(false, Cause::Probe);
            }
        }
    }

    fn move_mark(&mut self, cause: Cause, left: Memory) {
        let Some(mark) = self.mark else { return };
        // A slow collection is not worth repeating for a level that is known to be live.
        let tensors = if self.plan.freezes { left } else { left.max(mark) }.tensors;
        // Freed memory stays resident and is used again. Counting from there would raise the
        // budget a little at each collection, without end.
        let process = if cause == Cause::Pressure { left.process } else { mark.process };
        self.trimmed |= cause == Cause::Pressure;
        self.mark = Some(Memory { process, tensors });
    }
}
