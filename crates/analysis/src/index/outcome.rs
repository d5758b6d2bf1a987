//! How a job ended. This is the only place that decides it.

use std::collections::BTreeSet;

use memgauge_trace::{self as trace, Ending, Exit, Exits, Rank, Trace};
use serde::Serialize;

/// How a job ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It has not ended.
    Running,
    /// It came to its end.
    Finished,
    /// `--steps` ended it.
    Stopped,
    /// It raised an exception, or exited with a code other than 0.
    Failed,
    /// A signal ended it, or it vanished without closing its capture.
    Killed,
    /// The files do not say. A snapshot never does.
    Unknown,
}

impl Outcome {
    /// Whether the job is known to have ended badly.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Killed)
    }

    /// Whether the job is known to have done all that it was asked to.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Finished | Self::Stopped)
    }
}

/// What one capture says of how its process ended.
#[derive(Debug, Clone, Copy)]
pub struct ProcessEnd {
    pub ending: Ending,
    pub exits: Exits,
    pub rank: Option<Rank>,
    pub steps: u64,
}

impl ProcessEnd {
    /// Gives `None` for a snapshot, which does not record its end.
    pub fn of(trace: &Trace) -> Option<Self> {
        let (info, steps) = (trace.capture()?, trace.steps.count());
        Some(Self { ending: info.ending, exits: info.exits, rank: trace.rank, steps })
    }

    /// The outcome of this process alone.
    pub fn outcome(&self) -> Outcome {
        use trace::Outcome::{Finished, Interrupted, Raised, StepLimit};
        match (self.ending, self.exits.process) {
            (Ending::Running, _) => Outcome::Running,
            // If the job's clean-up fails after `--steps` has stopped it, memgauge caused that.
            (Ending::Closed(StepLimit), _) => Outcome::Stopped,
            (Ending::Closed(Raised), _) => Outcome::Failed,
            (Ending::Closed(Interrupted), _) | (_, Exit::Signal(_)) => Outcome::Killed,
            (_, Exit::Code(1..)) => Outcome::Failed,
            (Ending::Closed(Finished), _) | (_, Exit::Code(0)) => Outcome::Finished,
            (Ending::Abrupt, _) => Outcome::Killed,
            _ => Outcome::Unknown,
        }
    }

    /// Whether the capture goes on to the end of the process, so that its peak is the true one.
    pub fn is_recorded_to_the_end(&self) -> bool {
        match self.ending {
            Ending::Closed(reason) => reason != trace::Outcome::GaveUp,
            ending => ending == Ending::Abrupt,
        }
    }

    /// Launchers, data workers and compile workers have no rank and take no steps.
    fn is_helper(&self) -> bool {
        self.rank.is_none() && self.steps == 0
    }
}

/// How a job ended, and the evidence for it.
#[derive(Debug, Clone)]
pub struct JobEnd {
    /// The outcome of the job as a whole.
    pub outcome: Outcome,
    /// The process that decides the outcome, or `None` if the command's exit status decides it.
    pub(crate) decided_by: Option<ProcessEnd>,
    /// How the command of `memgauge run` ended.
    pub(crate) command: Exit,
    /// The most steps that any process finished.
    pub(crate) steps: u64,
    /// Whether every process, apart from helpers, is recorded to its end.
    pub(crate) is_recorded_to_the_end: bool,
    /// The ranks that left no capture, if there are any.
    pub(crate) missing_ranks: Option<MissingRanks>,
}

/// The ranks of a job that are not among its captures.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MissingRanks {
    pub lowest: u32,
    pub count: u32,
    pub world_size: u32,
}

impl JobEnd {
    /// Whether the job is known to have run to its end, with all of it recorded.
    pub fn is_complete_success(&self) -> bool {
        self.outcome.is_success() && self.is_recorded_to_the_end
    }

    /// Whether the job is still running, or was ended from outside, as by Ctrl-C or `--max-time`.
    pub fn is_cut_short(&self) -> bool {
        let is_interrupted =
            |process: ProcessEnd| process.ending == Ending::Closed(trace::Outcome::Interrupted);
        self.outcome == Outcome::Running
            || [Exit::INTERRUPTED, Exit::TIME_LIMIT, Exit::TERMINATED].contains(&self.command)
            || self.decided_by.is_some_and(is_interrupted)
    }

    /// `expects_all_ranks` is false where the user chose some files, or one process plays all ranks.
    pub(crate) fn of(all: &[ProcessEnd], expects_all_ranks: bool) -> Self {
        // Jobs routinely kill their helper processes. If a helper's end matters, the job fails too.
        let has_trainers = all.iter().any(|it| !it.is_helper());
        let main: Vec<_> = all.iter().filter(|it| !has_trainers || !it.is_helper()).collect();
        let command = all.iter().map(|it| it.exits.command).find(|it| *it != Exit::NotSeen);
        let command = command.unwrap_or_default();
        let missing_ranks = MissingRanks::among(all).filter(|_| expects_all_ranks);
        let first = |outcome| main.iter().find(|it| it.outcome() == outcome).map(|it| **it);

        // A launcher kills the other ranks once one has failed, so a failure comes before a kill.
        let decided_by = [Outcome::Failed, Outcome::Killed, Outcome::Running];
        let decided_by = decided_by.into_iter().find_map(first);
        // The command may fail only because a stopped process did not exit cleanly.
        let is_caused_by_stop = missing_ranks.is_none()
            && main.iter().all(|it| it.outcome() == Outcome::Stopped)
            && main.iter().any(|it| it.exits.process != Exit::Code(0));
        let (outcome, decided_by) = match (decided_by, command) {
            (_, Exit::TIME_LIMIT) => (Outcome::Killed, None),
            (Some(process), _) => (process.outcome(), decided_by),
            (_, Exit::Signal(_)) if !is_caused_by_stop => (Outcome::Killed, None),
            (_, Exit::Code(1..)) if !is_caused_by_stop => (Outcome::Failed, None),
            (_, Exit::NotSeen) if main.is_empty() || first(Outcome::Unknown).is_some() => {
                (Outcome::Unknown, first(Outcome::Unknown))
            }
            _ => match first(Outcome::Stopped) {
                Some(process) => (Outcome::Stopped, Some(process)),
                None => (Outcome::Finished, None),
            },
        };
        Self {
            outcome,
            decided_by,
            command,
            steps: all.iter().map(|it| it.steps).max().unwrap_or(0),
            is_recorded_to_the_end: main.iter().all(|it| it.is_recorded_to_the_end()),
            missing_ranks,
        }
    }
}

impl MissingRanks {
    fn among(processes: &[ProcessEnd]) -> Option<Self> {
        let ranks = processes.iter().filter_map(|it| it.rank);
        let world_size = ranks.clone().filter_map(|it| it.world_size).max()?;
        let present: BTreeSet<_> = ranks.map(|it| it.rank).filter(|it| *it < world_size).collect();
        let lowest = (0..world_size).find(|rank| !present.contains(rank))?;
        Some(Self { lowest, count: world_size - present.len() as u32, world_size })
    }
}

#[cfg(test)]
mod tests {
    use trace::Outcome::{Finished, Raised, StepLimit};

    use super::*;

    const CLEAN: Exit = Exit::Code(0);

    /// The outcome of a job of two ranks, from the ranks that left a capture.
    fn outcome(ranks: &[(Ending, Exit)], command: Exit) -> Outcome {
        let ends = (0..).zip(ranks).map(|(rank, &(ending, process))| ProcessEnd {
            ending,
            exits: Exits { process, command },
            rank: Some(Rank { rank, world_size: Some(2) }),
            steps: 3,
        });
        JobEnd::of(&ends.collect::<Vec<_>>(), true).outcome
    }

    #[test]
    fn one_bad_rank_decides_and_a_failure_comes_before_the_kills_that_follow_it() {
        let [finished, raised] = [Finished, Raised].map(|it| (Ending::Closed(it), Exit::NotSeen));
        let (killed, running) = ((Ending::Abrupt, Exit::Gone), (Ending::Running, Exit::NotSeen));
        assert_eq!(outcome(&[finished, finished], CLEAN), Outcome::Finished);
        assert_eq!(outcome(&[finished, (finished.0, Exit::Code(1))], CLEAN), Outcome::Failed);
        assert_eq!(outcome(&[finished, killed], Exit::Code(1)), Outcome::Killed);
        assert_eq!(outcome(&[killed, raised], Exit::Code(1)), Outcome::Failed);
        assert_eq!(outcome(&[finished, running], Exit::NotSeen), Outcome::Running);
        assert_eq!(outcome(&[finished, finished], Exit::Code(2)), Outcome::Failed);
    }

    #[test]
    fn a_failed_command_is_excused_only_by_a_stopped_rank_that_did_not_exit_cleanly() {
        let [clean, unclean] = [CLEAN, Exit::Code(3)].map(|it| (Ending::Closed(StepLimit), it));
        assert_eq!(outcome(&[clean, clean], CLEAN), Outcome::Stopped);
        assert_eq!(outcome(&[clean, unclean], Exit::Code(1)), Outcome::Stopped);
        assert_eq!(outcome(&[clean, clean], Exit::Code(1)), Outcome::Failed);
        assert_eq!(outcome(&[unclean], Exit::Code(1)), Outcome::Failed);
    }

    #[test]
    fn a_capture_that_ends_early_needs_an_exit_status_to_have_an_outcome() {
        for ending in [Ending::Cut, Ending::WriteFailed, Ending::Unfinished] {
            assert_eq!(outcome(&[(ending, Exit::NotSeen)], Exit::NotSeen), Outcome::Unknown);
            assert_eq!(outcome(&[(ending, Exit::NotSeen)], CLEAN), Outcome::Finished);
        }
        assert_eq!(outcome(&[], Exit::NotSeen), Outcome::Unknown);
    }
}
