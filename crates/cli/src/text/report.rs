//! `report` and `peak`. The verdict comes first, and a report fits one screen.

use std::cmp::Reverse;

use memgauge_analysis::{DeviceReport, Finding, FindingKind, Grouping, Report, Run};
use memgauge_policy::size;

use super::holders::{holders, place};
use super::layout::{
    ACCENT, BAD, BOLD, DIM, WARY, clean, counted, number, paint, paragraph, sparkline, table,
};

const REPORT_HOLDERS: usize = 8;
const PEAK_HOLDERS: usize = 40;
const DEVICE_ROWS: usize = 8;
const NOTES: usize = 4;

/// The text of `memgauge report`.
pub fn report(run: &Run) -> String {
    let report = run.report();
    let mut sections = Vec::new();
    match run.worst().and_then(|place| run.devices().nth(place)) {
        Some(device) => sections.extend([
            verdict(device, &report),
            findings(&report),
            picture(device),
            holders(&device.holders, REPORT_HOLDERS, "site", false),
            devices(&report),
        ]),
        None => {
            sections.extend([paragraph(&paint(BOLD, "No memory was recorded.")), findings(&report)])
        }
    }
    sections.push(notes(&report.notes));
    join(sections)
}

/// The text of `memgauge peak`, which is of the device that the report leads with.
pub fn peak(run: &Run, by: Grouping) -> String {
    let Some(place) = run.worst() else { return report(run) };
    let (report, peak) = (run.report(), run.peak(by));
    let noun = if by == Grouping::File { "file" } else { "site" };
    let mut remarks = report.notes.clone();
    if report.devices.len() > 1 {
        let others = counted(report.devices.len() as u64 - 1, "other device");
        remarks.insert(0, format!("For the {others}, add --json or name a rank's own file."));
    }
    join(vec![
        peak_sentence(&report.devices[place], &report),
        findings(&report),
        holders(&peak.devices[place].holders, PEAK_HOLDERS, noun, true),
        notes(&remarks),
    ])
}

fn join(mut sections: Vec<String>) -> String {
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn has_ranks(report: &Report) -> bool {
    report.files.iter().any(|file| file.rank != 0)
}

/// `rank 3 (cuda:3)`.
fn subject(device: &DeviceReport, report: &Report) -> String {
    let simulated = if device.simulated { "simulated " } else { "" };
    match (has_ranks(report), device.device_name().as_str()) {
        (true, name) => format!("rank {} ({simulated}{name})", device.rank),
        (false, "cpu") => "the CPU".to_owned(),
        (false, name) => format!("{simulated}{name}"),
    }
}

fn when(step: Option<u64>, device: &DeviceReport) -> String {
    match step {
        Some(step) if step > device.steps => format!(", after step {}", number(device.steps)),
        Some(step) => format!(", in step {}", number(step)),
        None => String::new(),
    }
}

fn peak_sentence(device: &DeviceReport, report: &Report) -> String {
    let (bytes, subject) = (size::format(device.peak_requested_bytes), subject(device, report));
    paragraph(&paint(
        BOLD,
        &match device.events {
            0 => format!("Tensors held {bytes} on {subject}."),
            _ => {
                format!("Tensors peaked at {bytes} on {subject}{}.", when(device.peak_step, device))
            }
        },
    ))
}

fn verdict(device: &DeviceReport, report: &Report) -> String {
    let Some(oom) = &device.last_oom else { return peak_sentence(device, report) };
    let times =
        if device.ooms > 1 { format!(" {} times", number(device.ooms)) } else { String::new() };
    let last = if device.ooms > 1 && oom.step.is_some() { ", last" } else { "" };
    let when = when(oom.step, device);
    let when = if last.is_empty() { when } else { when.replacen(',', last, 1) };
    let headline = format!("Out of memory{times} on {}{when}.", subject(device, report));
    let asker = oom.site.as_ref().map_or("It".to_owned(), |site| paint(ACCENT, &place(site, &[])));
    let free =
        oom.device_free_bytes.map(|it| format!(", with {} free on the device", size::format(it)));
    let request =
        format!("{asker} asked for {}{}.", size::format(oom.bytes), free.unwrap_or_default());
    paragraph(&paint(BAD, &headline)) + &paragraph(&request)
}

fn picture(device: &DeviceReport) -> String {
    let (requested, reserved) =
        (device.peak_requested_bytes, size::format(device.peak_reserved_bytes));
    if device.events == 0 {
        return format!("  {} requested, {reserved} reserved\n", size::format(requested));
    }
    let mut figures = format!("{} at the peak", size::format(requested));
    if device.device_type != "cpu" {
        figures += &format!(", {reserved} reserved");
    }
    let steps = (device.steps > 0).then(|| counted(device.steps, "step") + ", ");
    let extent = format!(
        "{}{}, {} live at the end",
        steps.unwrap_or_default(),
        counted(device.events, "event"),
        size::format(device.final_requested_bytes),
    );
    let bars = paint(ACCENT, &sparkline(&device.timeline, requested));
    format!("  requested {bars}  {figures}\n            {}\n", paint(DIM, &extent))
}

/// The first finding of each kind, and how many more there are.
fn findings(report: &Report) -> String {
    let describe = |same: &[Finding]| {
        let first = &same[0];
        let (style, kind) = match first.kind {
            FindingKind::Killed => (BAD, "killed"),
            FindingKind::Truncated => (WARY, "truncated"),
        };
        let rank =
            if has_ranks(report) { format!(" (rank {})", first.rank) } else { String::new() };
        let mut text =
            format!("{} {}", paint(style, &format!("{kind}{rank}:")), clean(&first.message));
        if let Some(site) = &first.site {
            text += &format!(" The most came from {}.", paint(ACCENT, &place(site, &[])));
        }
        if same.len() > 1 {
            text += &format!(" --json lists {} more of this kind.", same.len() - 1);
        }
        paragraph(&text)
    };
    report.findings.chunk_by(|a, b| a.kind == b.kind).map(describe).collect()
}

/// Every device if they are few, and otherwise the fullest.
fn devices(report: &Report) -> String {
    if report.devices.len() < 2 {
        return String::new();
    }
    let mut devices: Vec<_> = report.devices.iter().collect();
    let left_out = devices.len().saturating_sub(DEVICE_ROWS);
    if left_out > 0 {
        devices.sort_by_key(|it| Reverse((it.device_type != "cpu", it.peak_requested_bytes)));
    }
    let heading = ["rank", "device", "requested", "reserved", "steps", "events"];
    let mut rows = vec![heading.map(|title| paint(DIM, title)).to_vec()];
    rows.extend(devices.iter().take(DEVICE_ROWS).map(|device| {
        vec![
            device.rank.to_string(),
            device.device_name(),
            size::format(device.peak_requested_bytes),
            size::format(device.peak_reserved_bytes),
            number(device.steps),
            number(device.events),
        ]
    }));
    let more =
        (left_out > 0).then(|| format!("  {}\n", paint(DIM, &format!("and {left_out} more"))));
    table(rows, &[0, 2, 3, 4, 5]) + &more.unwrap_or_default()
}

fn notes(notes: &[String]) -> String {
    let more = notes.len().saturating_sub(NOTES);
    let more = (more > 0).then(|| format!("`memgauge report --json` lists {more} more."));
    notes.iter().take(NOTES).chain(&more).map(|note| paragraph(&clean(note))).collect()
}
