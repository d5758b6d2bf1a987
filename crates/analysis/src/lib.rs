//! Answers about traces. Everything here is data; the command and the Python package present it.
//!
//! A trace is first reduced to a [`Summary`], which is small, so that a run of any number of ranks
//! can be read. The serialised forms of the answers are the commands' `--json`.

mod advice;
mod check;
mod completeness;
mod cycles;
mod diff;
pub mod explore;
mod focus;
mod heat;
mod holders;
mod host;
mod imbalance;
mod kinds;
mod leaks;
mod lives;
mod marks;
mod meaning;
mod memory_cap;
mod oom;
mod outcome;
mod outcome_message;
mod pauses;
mod report;
mod retries;
mod run;
mod scan;
mod site;
mod source;
mod summary;
mod tune;
mod view;

pub use advice::Advice;
pub use check::{Check, Limits, Verdict};
pub use diff::{Change, Diff};
pub use focus::Focus;
pub use heat::{Heat, HeatRow, Metric};
pub use holders::{Attribution, Grouping, Holder};
pub use kinds::Kind;
pub use leaks::{Leak, Leaks};
pub use outcome::{JobEnd, Outcome};
pub use outcome_message::NO_FORWARD_PASS;
pub use pauses::{GcPauses, RankPauses};
pub use report::{
    DevicePeak, DeviceReport, FileReport, Finding, FindingKind, Fit, Oom, Peak, Report, SCHEMA,
    Unreadable,
};
pub use run::{Run, RunFile};
pub use site::Site;
pub use summary::{Detail, Summary};
pub use tune::{Candidate, Match, Tune, TuneError, tune};

/// A sum of figures from a file, which can be anything.
fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// `1 step`, `12 steps`.
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", memgauge_units::size::grouped(count), if count == 1 { "" } else { "s" })
}
