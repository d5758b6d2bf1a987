//! The answer of `memgauge diff`.

use serde::Serialize;

use super::SCHEMA;
use super::peak::DevicePeak;
use super::report::DeviceReport;
use super::run::{Run, Unreadable};
use crate::index::peak_changes::{self, Change, Code};
use crate::messages::caveats::{self, FalsePeak};

/// What `memgauge diff` says. It compares the devices that the two reports lead with.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Diff {
    /// [`SCHEMA`].
    pub schema: u32,
    /// The first run's peak, without its holders.
    pub before: DevicePeak,
    /// The second run's peak, without its holders.
    pub after: DevicePeak,
    /// The change in the requested peak.
    pub delta_bytes: i64,
    /// Each site whose bytes at the peak differ, the largest change first.
    pub changes: Vec<Change>,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// The files of either run that could not be read.
    pub unreadable: Vec<Unreadable>,
}

impl Run {
    /// The answer of `memgauge diff`, from this run to `later`. It is `None` unless both had memory.
    pub fn diff(&self, later: &Self) -> Option<Diff> {
        let unreadable = [&self.unreadable[..], &later.unreadable].concat();
        Some(Diff { unreadable, ..Diff::of(self.lead()?.report, later.lead()?.report) })
    }
}

impl Diff {
    /// Compares the peaks of two devices.
    pub fn of(before: &DeviceReport, after: &DeviceReport) -> Self {
        let mut notes = Vec::new();
        if before.device.kind != after.device.kind {
            notes.push(caveats::different_devices(before.device, after.device));
        }
        for (is_first, device) in [(true, before), (false, after)] {
            if device.fatal_oom().is_some() {
                notes.push(caveats::false_peak(is_first, FalsePeak::RanOutOfMemory));
            } else if device.events == 0 {
                notes.push(caveats::false_peak(is_first, FalsePeak::NoHistory));
            }
        }
        Self {
            schema: SCHEMA,
            before: DevicePeak::new(before, Vec::new()),
            after: DevicePeak::new(after, Vec::new()),
            delta_bytes: peak_changes::delta(
                before.peak_requested_bytes,
                after.peak_requested_bytes,
            ),
            changes: peak_changes::between(&before.holders, &after.holders, Code::Edited),
            notes,
            unreadable: Vec::new(),
        }
    }
}
