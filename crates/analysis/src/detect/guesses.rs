//! Whether the values that a dry run guessed matter to its verdict.
//!
//! A job that read a guess is run again with other guesses: those that take more memory if it
//! fitted, and those that take less if it did not.

use memgauge_trace::{Action, Guess, GuessUse, Rerun};

use crate::index::device::DeviceIndex;

/// What the guesses mean for one device.
#[derive(Debug, Clone, Default)]
pub struct Guesses {
    /// Every guess that the process read.
    pub all: Vec<Guess>,
    /// The run with other guesses, if there was one.
    pub other: Option<Rerun>,
    /// Whether that run made other requests.
    pub changes_requests: bool,
    /// Whether that run had a higher peak.
    pub raises_peak: bool,
    /// Whether that run tried to take more memory, and did not.
    pub keep_peak: bool,
    /// Whether the verdict could be the opposite on a real GPU.
    pub decide_verdict: bool,
}

impl Guesses {
    pub fn of(index: &DeviceIndex<'_>) -> Self {
        let (all, other) = (index.trace.guesses(), index.rerun_with_other_guesses().cloned());
        let (capacity, ran_out) = (index.capacity().unwrap_or(0), index.fatal_failure().is_some());
        let decide_verdict = match (&other, ran_out) {
            (None, _) => all.iter().any(|it| it.kind != GuessUse::Number && is_open(it, ran_out)),
            (Some(other), false) => {
                // A job's only branch may be an assertion, but other guesses need a whole run.
                let is_one_branch = matches!(&*all, [Guess { kind: GuessUse::Branch, .. }]);
                other.needed_bytes > capacity || !(other.is_complete || is_one_branch)
            }
            // A job that another branch ends early has not shown that it fits.
            (Some(other), true) => {
                let got_further = other.steps > index.step_count() || other.steps == 0;
                other.is_complete && got_further && other.needed_bytes <= capacity
            }
        };
        let differs = |other: &Rerun| !ran_out && other.total_bytes != total_bytes(index);
        let changes_requests = other.as_ref().is_some_and(differs) || decide_verdict;
        let peak = index.usage.peak.requested;
        let raises_peak =
            !ran_out && other.as_ref().is_some_and(|it| it.peak_requested_bytes > peak);
        let keep_peak = !ran_out && other.as_ref().is_some_and(|it| it.is_complete) && !raises_peak;
        Self { all, other, changes_requests, raises_peak, keep_peak, decide_verdict }
    }

    /// Whether a run with other guesses could change the verdict.
    pub fn need_another_run(&self, ran_out: bool) -> bool {
        self.all.iter().any(|guess| is_open(guess, ran_out))
    }

    /// The guesses that decided something, shapes first.
    pub fn deciding(&self) -> Vec<&Guess> {
        let matters = |guess: &&Guess| guess.kind != GuessUse::Number || self.changes_requests;
        let mut found: Vec<_> = self.all.iter().filter(matters).collect();
        found.sort_by_key(|guess| guess.kind);
        found
    }
}

/// Balanced routing is the least that a job must be able to hold, and so is generation up to its
/// limit. So choices leave no doubt about a job that does not fit.
fn is_open(guess: &Guess, ran_out: bool) -> bool {
    !(ran_out && guess.is_choice)
}

/// The sum of all of a device's requests, which tells two runs of a job apart.
pub fn total_bytes(index: &DeviceIndex<'_>) -> u64 {
    let events = index.history.stretches.iter().flat_map(|stretch| stretch.events.iter());
    events.filter(|it| it.action == Action::Alloc).fold(0, |sum, it| sum.wrapping_add(it.size))
}
