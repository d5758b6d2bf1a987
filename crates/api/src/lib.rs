//! Paths in, answers out, as data and as text. The command, the server and the Python package all
//! come here, and none of them reads or analyses a file by itself.

mod advise;
mod files;
mod hardware;
mod inspect;
mod live;
mod load;
mod progress;
mod recorded_gpu;
mod rerun;
pub mod text;
mod tune;

pub use advise::{advise, advise_on};
pub use files::{Files, explore_file};
pub use hardware::{check_dry_run, check_recording};
pub use inspect::inspect;
pub use live::Live;
pub use load::{Progress, summarise, summarise_with_requests};
pub use memgauge_analysis::{
    Attempt, Detail, DeviceReport, Diff, FileReport, Finding, FitResult, FitSearch, FitTrial,
    FitValue, FitValues, Grouping, HardwareCheck, JobCheck, Limits, Machine, Metric, NamedDevice,
    Outcome, RangeSearch, RecordedGpu, Report, Run, SCHEMA, explore,
};
pub use memgauge_input::Selection;
pub use memgauge_trace::lock;
pub use progress::{progress, stopped_processes};
pub use recorded_gpu::recorded_gpu;
pub use rerun::add_rerun;
pub use tune::tune;
