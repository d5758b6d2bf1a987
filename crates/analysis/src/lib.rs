//! Answers about traces. Everything here is data; the command and the Python package present it.
//!
//! A trace is first reduced to a [`Summary`], which is small, so that a run of any number of ranks
//! can be read. The serialised forms of [`Report`] and [`Peak`] are the commands' `--json`.

mod completeness;
mod holders;
mod report;
mod run;
mod scan;
mod site;
mod source;
mod summary;

pub use holders::{Attribution, Grouping, Holder};
pub use report::{
    DevicePeak, DeviceReport, FileReport, Finding, FindingKind, Fit, Oom, Peak, Report, SCHEMA,
    Unreadable,
};
pub use run::Run;
pub use site::Site;
pub use summary::Summary;
