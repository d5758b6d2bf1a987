//! What is worked out once for a trace, and shared by all detectors, cures and queries.
//!
//! A *moment* is a count of a device's events, so moment 0 is before the first event. A *site* is the
//! line of code that an allocation is blamed on.

pub mod batch;
pub mod block_facts;
pub mod calls;
mod cursor;
pub mod device;
pub mod free_space;
pub mod garbage;
pub mod gc_pauses;
pub mod growth;
pub mod holders;
pub mod iterations;
pub mod job;
pub mod kinds;
pub mod labels;
pub mod layers;
pub mod lifetimes;
pub mod live_blocks;
pub mod memory_cap;
pub mod operations;
pub mod outcome;
pub mod outside;
pub mod peak_changes;
pub mod phases;
pub mod profile;
pub mod shapes;
pub mod sharding;
pub mod site;
pub mod source;
pub mod stack_roles;
pub mod step_bounds;
pub mod usage;

/// Adds up figures from a file. They can be anything, so the sum saturates.
pub fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// A count of things, and their bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl Tally {
    /// Counts one more thing of this size.
    pub fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

/// Makes two passes over a history, on two threads if it is long. Only the first leaves this thread.
pub fn both<A: Send, B>(
    history: &memgauge_trace::DeviceTrace,
    first: impl Fn() -> A + Sync,
    second: impl FnOnce() -> B,
) -> (A, B) {
    /// A shorter history takes about as long as starting a thread.
    const MIN_EVENTS: u64 = 100_000;
    std::thread::scope(|scope| {
        let spawn = || std::thread::Builder::new().spawn_scoped(scope, &first).ok();
        let thread = (history.event_count() >= MIN_EVENTS).then(spawn).flatten();
        let second = second();
        (thread.and_then(|thread| thread.join().ok()).unwrap_or_else(&first), second)
    })
}
