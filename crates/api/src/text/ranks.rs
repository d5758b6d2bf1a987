//! The table of ranks and devices.

use std::cmp::Reverse;

use memgauge_analysis::{DeviceReport, FileReport, Report, Run};
use memgauge_units::size;

use super::layout::{DIM, clean, number, paint, table};

const ROWS: usize = 8;

/// Every device if they are few, and otherwise the fullest, with one of each pipeline stage first.
pub fn devices(run: &Run, report: &Report) -> String {
    // Beside an accelerator, a few scalars on the CPU are not worth a row.
    let has_accelerator = report.devices.iter().any(|it| it.device_type != "cpu");
    let matters = |it: &DeviceReport| {
        !has_accelerator || it.device_type != "cpu" || it.peak_requested_bytes >= 1 << 20
    };
    let mut devices: Vec<_> = run.files_and_devices().filter(|it| matters(it.1)).collect();
    if report.files.len() < 2 && devices.len() < 2 {
        return String::new();
    }
    let left_out = devices.len().saturating_sub(ROWS);
    if left_out > 0 {
        devices.sort_by_key(|(_, it)| Reverse((it.device_type != "cpu", it.peak_requested_bytes)));
        let mut stages = std::collections::BTreeSet::new();
        let (firsts, rest): (Vec<_>, _) =
            devices.iter().partition(|it| stages.insert(it.0.stage()));
        devices = firsts.into_iter().chain::<Vec<_>>(rest).take(ROWS).collect();
    }
    devices.sort_by_key(|(file, _)| file.stage());

    let by_file = run.telling_paths().is_some();
    let paused = |file: &FileReport| {
        let pauses = report.gc.as_ref()?.ranks.iter().find(|it| it.rank == file.rank)?;
        Some(format!("{:.2} s", pauses.pause_us as f64 / 1e6))
    };
    let cells = |&(file, device): &(&FileReport, &DeviceReport)| {
        [
            ("stage", file.stage().map(|it| it.to_string())),
            ("file", by_file.then(|| clean(file.name()))),
            ("rank", (!by_file).then(|| device.rank.to_string())),
            ("device", Some(device.device_name())),
            ("requested", Some(size::format(device.peak_requested_bytes))),
            ("reserved", Some(size::format(device.peak_reserved_bytes))),
            ("headroom", device.headroom_bytes.map(size::format)),
            ("steps", Some(number(device.steps))),
            ("events", Some(number(device.events))),
            ("gc", paused(file)),
        ]
    };
    let cells: Vec<_> = devices.iter().map(cells).collect();
    let Some(first) = cells.first() else { return String::new() };
    let shown: Vec<_> =
        (0..first.len()).filter(|&at| cells.iter().any(|row| row[at].1.is_some())).collect();
    let mut rows = vec![shown.iter().map(|&at| paint(DIM, first[at].0)).collect()];
    rows.extend(
        cells
            .iter()
            .map(|row| shown.iter().map(|&at| row[at].1.clone().unwrap_or_default()).collect()),
    );
    let right: Vec<_> =
        (0..shown.len()).filter(|&it| !["file", "device"].contains(&first[shown[it]].0)).collect();
    let more =
        (left_out > 0).then(|| format!("  {}\n", paint(DIM, &format!("and {left_out} more"))));
    table(rows, &right) + &more.unwrap_or_default()
}
