//! A device's blocks as plain lifetimes and sizes, which a cure can change.

use memgauge_allocator::Script;
use memgauge_trace::Lane;

use crate::index::kinds::Kind;
use crate::index::lifetimes::{Lifetime, NEVER};
use crate::index::stack_roles::Phase;

/// A point in the changed job. Between two recorded events there is room for new ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub moment: u64,
    /// It is 0 for the recorded event that leads to the moment, and counts the new events after it.
    order: u32,
}

/// What happens between two recorded events, in this order. Several cures may add events there.
#[derive(Debug, Clone, Copy)]
pub enum Slot {
    /// A layer returns, and frees what it does not keep.
    Return = 1,
    /// The gradients of a sharded layer are copied, and then reduced.
    Copy,
    Reduce,
    /// The weights of a sharded layer are gathered, then unpacked, and the next are fetched.
    Gather,
    Unpack,
    Prefetch,
    /// A layer begins its work. Any number of events may follow.
    Begin,
}

impl Time {
    pub const NEVER: Self = Self::at(NEVER);

    pub const fn at(moment: u64) -> Self {
        Self { moment, order: 0 }
    }

    pub fn after(moment: u64, slot: Slot) -> Self {
        Self { moment, order: slot as u32 }
    }

    pub fn later_by(self, events: usize) -> Self {
        Self { order: self.order.saturating_add(events as u32), ..self }
    }
}

/// What decides the size of a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Batch,
    /// It is a weight, or has one element for each of a weight's, as a gradient or a cast has.
    Weights,
    /// Neither does, as for a workspace of cuBLAS.
    Fixed,
}

#[derive(Debug, Clone, Copy)]
pub struct Block<'a> {
    pub from: Time,
    pub until: Time,
    pub size: u64,
    pub lane: Lane,
    pub kind: Kind,
    pub phase: Phase,
    pub extent: Extent,
    /// The recorded block that this one is, or stands in for.
    pub origin: &'a Lifetime,
}

impl Block<'_> {
    pub fn scale(&mut self, factor: f64) {
        self.size = (self.size as f64 * factor).ceil() as u64;
    }

    /// Frees the block at `time`, unless it is freed earlier anyway.
    pub fn free_by(&mut self, time: Time) {
        self.until = self.until.min(time.max(self.from.later_by(1)));
    }
}

/// Which of the possible outcomes of a cure to work out, if the trace leaves it open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    Least,
    Likely,
    Most,
}

/// The blocks are in no particular order.
pub type Schedule<'a> = Vec<Block<'a>>;

/// Each allocation and each free, with its block's row. At one time, frees come first.
fn events(schedule: &[Block<'_>]) -> Vec<(Time, bool, u32)> {
    let blocks = (0..).zip(schedule).filter(|(_, it)| it.size > 0 && it.from < it.until);
    let mut events: Vec<_> =
        blocks.flat_map(|(row, it)| [(it.from, true, row), (it.until, false, row)]).collect();
    events.sort_unstable();
    events
}

/// The most bytes that are live at once, and the first time at which they are.
pub fn peak(schedule: &[Block<'_>]) -> (u64, Time) {
    let (mut live, mut peak) = (0u128, (0, Time::at(0)));
    for (time, is_allocation, row) in events(schedule) {
        let size = u128::from(schedule[row as usize].size);
        live = if is_allocation { live + size } else { live - size };
        if live > peak.0 {
            peak = (live, time);
        }
    }
    (peak.0.try_into().unwrap_or(u64::MAX), peak.1)
}

/// The requests that the allocator would get.
pub fn script(schedule: &[Block<'_>]) -> Script {
    let (mut script, mut numbers) = (Script::default(), vec![0; schedule.len()]);
    for (_, is_allocation, row) in events(schedule) {
        let (block, number) = (&schedule[row as usize], &mut numbers[row as usize]);
        match is_allocation {
            true => *number = script.add_request(block.size, block.lane),
            false => script.add_free(*number),
        }
    }
    script.peaks.requested = peak(schedule).0;
    script
}
