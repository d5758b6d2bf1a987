//! Answers about traces, as data. The command and the Python package present them.
//!
//! Data flows one way through these layers, and each imports only from those before it:
//!
//! 1. `index` works out lifetimes, steps, phases, sites and kinds, once for each trace.
//! 2. `detect` finds what went wrong, as typed [`Evidence`].
//! 3. `cures` finds what would help, and replays it.
//! 4. [`messages`] puts evidence and cures into words.
//! 5. `answers` assembles the answer of each command.
//! 6. [`explore`] answers the viewer's queries.

mod answers;
mod cures;
mod detect;
pub mod explore;
mod index;
pub mod messages;
#[cfg(test)]
mod tests;

pub use answers::SCHEMA;
pub use answers::advise::{Cure, Cures, Plan, advise};
pub use answers::causes::Cause;
pub use answers::check::{Check, Limits, Verdict};
pub use answers::diff::Diff;
pub use answers::dry_run::progress_of;
pub use answers::fit::{FitResult, FitSearch, FitTrial, FitValue, FitValues};
pub use answers::hardware::{HardwareCheck, JobCheck, Machine, Peaks};
pub use answers::heat::{Heat, HeatRow, Metric};
pub use answers::leaks::{Leak, Leaks};
pub use answers::logs::LoggedOom;
pub use answers::named_device::NamedDevice;
pub use answers::peak::{DevicePeak, Peak};
pub use answers::recorded_gpu::{RecordedGpu, recorded_gpus};
pub use answers::report::{Advice, DeviceReport, FileReport, Finding, Fit, Loop, Oom, Report};
pub use answers::rerun::measure_rerun;
pub use answers::run::{Run, RunFile, Unreadable};
pub use answers::summary::{Detail, Summary};
pub use answers::top::{Gauge, RankStatus};
pub use answers::tune::{Match, Tune, tune};
pub use cures::allocator_settings::{Candidate, TuneError};
pub use cures::largest_fit::{Attempt, RangeSearch, Requests};
pub use detect::Evidence;
pub use detect::out_of_memory::OomCause;
pub use index::block_facts::{BlockFacts, KeptBy};
pub use index::gc_pauses::{GcPauses, RankPauses};
pub use index::holders::{Attribution, Grouping, Holder};
pub use index::kinds::Kind;
pub use index::outcome::{JobEnd, Outcome};
pub use index::peak_changes::Change;
pub use index::site::{Site, shortest_unique_path};
