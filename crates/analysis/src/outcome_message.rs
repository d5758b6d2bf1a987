//! How a job ended, in words.

use memgauge_trace::{self as trace, Ending, Exit};

use crate::counted;
use crate::outcome::{JobEnd, MissingRanks, Outcome, ProcessEnd};

/// The note on a dry run that fits, and did no more than set up.
pub const NO_FORWARD_PASS: &str =
    "No forward pass was seen, so this may cover only the job's set-up.";

const RUNNING: &str = "The job is still running; this is its state so far.";

impl JobEnd {
    /// One or two sentences for the first lines of a report. Snapshots have none.
    pub fn message(&self) -> Option<String> {
        let when = after_steps(self.decided_by.map_or(self.steps, |it| it.steps));
        let mut message = match (self.outcome, &self.decided_by) {
            (Outcome::Unknown, None) => return None,
            (Outcome::Unknown, _) => {
                format!("It is not known how the job ended: the recording stops {when}.")
            }
            (Outcome::Running, _) => RUNNING.to_owned(),
            (Outcome::Finished, _) if self.steps == 0 => "The job finished.".into(),
            (Outcome::Finished, _) => {
                format!("The job finished after {}.", counted(self.steps, "step"))
            }
            (Outcome::Stopped, _) => stopped(&when),
            (Outcome::Failed, Some(process)) => {
                format!("The job failed: {} {when}.", cause(process))
            }
            (Outcome::Killed, Some(process)) => {
                format!("The job was killed: {} {when}.", cause(process))
            }
            (Outcome::Failed, None) => {
                format!("The job failed: its command {} {when}.", describe(self.command))
            }
            (Outcome::Killed, None) => {
                format!("The job was killed: its command {} {when}.", describe(self.command))
            }
        };
        if let Some(missing) = self.missing_ranks {
            message += &format!(" {}", missing.message());
        }
        Some(message)
    }
}

impl MissingRanks {
    fn message(self) -> String {
        let Self { lowest, count, world_size } = self;
        let which = match count {
            1 => format!("Rank {lowest} of the job's {world_size} has no capture here. It"),
            _ => format!(
                "{count} of the job's {world_size} ranks have no capture here, starting with rank \
                 {lowest}. They"
            ),
        };
        format!(
            "{which} may have written to another folder, ended before making a tensor, or been \
             started without PYTHONPATH and the MEMGAUGE_RUN_* variables, as over ssh."
        )
    }
}

/// `after step 3`, or that there was none.
pub(crate) fn after_steps(steps: u64) -> String {
    match steps {
        0 => "before any step had finished".to_owned(),
        steps => format!("after step {steps}"),
    }
}

/// The note on a process that did not simply finish, for readers of the JSON's `notes`.
pub(crate) fn ending_note(ending: Ending, when: &str) -> Option<String> {
    use trace::Outcome::{Interrupted, Raised, StepLimit};
    Some(match ending {
        Ending::Closed(Raised) => format!("The job raised an exception {when}."),
        Ending::Closed(Interrupted) => format!("The job was interrupted {when}."),
        Ending::Closed(StepLimit) => stopped(when),
        Ending::Running => RUNNING.to_owned(),
        _ => return None,
    })
}

fn stopped(when: &str) -> String {
    format!("The job was stopped {when}; --steps sets when.")
}

fn cause(process: &ProcessEnd) -> String {
    let who = match process.rank.filter(|it| it.world_size != Some(1)) {
        Some(rank) => format!("rank {}", rank.rank),
        None => "it".to_owned(),
    };
    match process.ending {
        Ending::Closed(trace::Outcome::Raised) => format!("{who} raised an exception"),
        Ending::Closed(trace::Outcome::Interrupted) => format!("{who} was interrupted"),
        _ => format!("{who} {}", describe(process.exits.process)),
    }
}

/// What a process did, to follow its name.
pub(crate) fn describe(exit: Exit) -> String {
    // Only these numbers are the same on every system.
    let names = [(1, "HUP"), (2, "INT"), (6, "ABRT"), (9, "KILL"), (11, "SEGV"), (15, "TERM")];
    match exit {
        Exit::Code(code) => format!("exited with code {code}"),
        Exit::Signal(signal) => match names.iter().find(|(number, _)| *number == signal) {
            Some((_, name)) => format!("was ended by SIG{name}"),
            None => format!("was ended by signal {signal}"),
        },
        Exit::NotSeen | Exit::Gone => "ended abruptly".to_owned(),
    }
}
