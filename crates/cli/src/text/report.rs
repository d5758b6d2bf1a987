//! `report` and `peak`. The verdict comes first, and a report fits one screen.

use std::cmp::Reverse;

use memgauge_analysis::{DeviceReport, Finding, FindingKind, Grouping, Oom, Report, Run};
use memgauge_policy::size;

use super::holders::{holders, place};
use super::layout::{
    ACCENT, BAD, BOLD, DIM, GOOD, WARY, clean, counted, number, paint, paragraph, sparkline, table,
};

const REPORT_HOLDERS: usize = 8;
const PEAK_HOLDERS: usize = 40;
const DEVICE_ROWS: usize = 8;
const NOTES: usize = 6;

/// The device that the text is about.
struct Focus<'a> {
    device: &'a DeviceReport,
    /// `rank 3 (cuda:3)`.
    name: String,
}

impl<'a> Focus<'a> {
    fn of(run: &'a Run, report: &Report) -> Option<Self> {
        let place = run.worst()?;
        let device = run.devices().nth(place)?;
        let name =
            format!("{}{}", if device.simulated { "simulated " } else { "" }, device.device_name());
        let name = match run.telling_paths() {
            Some(paths) => format!("{name} of {}", file_name(paths[place])),
            None if has_ranks(report) => format!("rank {} ({name})", device.rank),
            None if name == "cpu" => "the CPU".to_owned(),
            None => name,
        };
        Some(Self { device, name })
    }

    fn when(&self, step: Option<u64>) -> String {
        match step {
            Some(step) if step > self.device.steps => {
                format!(", after step {}", number(self.device.steps))
            }
            Some(step) => format!(", in step {}", number(step)),
            None => String::new(),
        }
    }

    fn peak(&self) -> String {
        let Self { device, name } = self;
        let bytes = size::format(device.peak_requested_bytes);
        match device.events {
            0 => format!("Tensors held {bytes} on {name}."),
            _ => format!("Tensors peaked at {bytes} on {name}{}.", self.when(device.peak_step)),
        }
    }

    /// What a dry run was for. Empty for any other.
    fn fit(&self) -> String {
        let device = self.device;
        let (Some(fit), Some(capacity)) = (&device.fit, device.capacity_bytes) else {
            return String::new();
        };
        let gpu = format!(
            "{} ({})",
            clean(device.name.as_deref().unwrap_or("GPU")),
            size::format(capacity)
        );
        let headline = match fit.fits {
            Some(true) => paint(
                GOOD.bold(),
                &format!("It fits on {gpu}, with {} to spare.", size::format(fit.spare_bytes)),
            ),
            Some(false) => paint(BAD, &format!("It does not fit on {gpu}.")),
            None => {
                paint(WARY, &format!("No verdict for {gpu}: the job stopped for another reason."))
            }
        };
        let sum = [
            (device.peak_reserved_bytes, "reserved by PyTorch at its peak"),
            (fit.overhead_bytes, "allowed for the CUDA context and NCCL (--overhead)"),
            (fit.spare_bytes, "free"),
            (capacity, "on the device"),
        ];
        let rows = sum.map(|(bytes, what)| vec![size::format(bytes), paint(DIM, what)]);
        format!("{}\n{}\n", paragraph(&headline), table(rows.to_vec(), &[0]))
    }

    fn verdict(&self) -> String {
        let Self { device, name } = self;
        let mut text = self.fit();
        text += &match device.fatal_oom() {
            Some(oom) => {
                paragraph(&paint(BAD, &format!("Out of memory on {name}{}.", self.when(oom.step))))
            }
            None => paragraph(&paint(BOLD, &self.peak())),
        };
        if let Some(oom) = &device.last_oom {
            let failed = format!(
                "{} failed, and the job went on. Last{},",
                counted(device.ooms, "request"),
                self.when(oom.step)
            );
            text += &paragraph(&if oom.survived {
                format!("{failed} {}", request(oom))
            } else {
                request(oom)
            });
        }
        text
    }
}

/// The text of `memgauge report`.
pub fn report(run: &Run) -> String {
    let report = run.report();
    let Some(focus) = Focus::of(run, &report) else {
        let headline = paragraph(&paint(BOLD, "No memory was recorded."));
        return join([headline, findings(&report), notes(&report.notes)]);
    };
    let device = focus.device;
    let holders = match device.fatal_oom() {
        Some(oom) => {
            let title = format!("{} was live at the failure:", size::format(oom.requested_bytes));
            format!(
                "  {}\n{}",
                paint(DIM, &title),
                holders(&oom.holders, REPORT_HOLDERS, "site", false)
            )
        }
        None => holders(&device.holders, REPORT_HOLDERS, "site", false),
    };
    join([
        focus.verdict(),
        findings(&report),
        picture(device),
        holders,
        devices(run, &report),
        notes(&report.notes),
    ])
}

/// The text of `memgauge peak`, which is of the device that the report leads with.
pub fn peak(run: &Run, by: Grouping) -> String {
    let (summary, peak) = (run.report(), run.peak(by));
    let (Some(place), Some(focus)) = (run.worst(), Focus::of(run, &summary)) else {
        return report(run);
    };
    let noun = if by == Grouping::File { "file" } else { "site" };
    let mut remarks = summary.notes.clone();
    if summary.devices.len() > 1 {
        let others = counted(summary.devices.len() as u64 - 1, "other device");
        let or = if summary.files.len() > 1 { ", or name one file" } else { "" };
        remarks.insert(0, format!("For the {others}, add --json{or}."));
    }
    join([
        paragraph(&paint(BOLD, &focus.peak())),
        findings(&summary),
        holders(&peak.devices[place].holders, PEAK_HOLDERS, noun, true),
        notes(&remarks),
    ])
}

fn join(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn has_ranks(report: &Report) -> bool {
    report.files.iter().any(|file| file.rank != 0)
}

fn file_name(path: &str) -> String {
    clean(path.rsplit(['/', '\\']).next().unwrap_or(path))
}

fn request(oom: &Oom) -> String {
    let asker = oom.site.as_ref().map_or("It".to_owned(), |site| paint(ACCENT, &place(site, &[])));
    let room = oom.device_free_bytes.map(|free| {
        let [unused, free] = [oom.reserved_bytes.saturating_sub(oom.requested_bytes), free].map(size::format);
        format!(" The {unused} reserved beyond the tensors could not serve it, and no new segment could be had with {free} free on the device.")
    });
    format!("{asker} asked for {}.{}", size::format(oom.bytes), room.unwrap_or_default())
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
fn devices(run: &Run, report: &Report) -> String {
    // Beside an accelerator, a few scalars on the CPU are not worth a table.
    let matters =
        |it: &&DeviceReport| it.device_type != "cpu" || it.peak_requested_bytes >= 1 << 20;
    if report.files.len() < 2 && report.devices.iter().filter(matters).count() < 2 {
        return String::new();
    }
    let mut devices: Vec<_> = report.devices.iter().enumerate().collect();
    let paths = run.telling_paths();
    let left_out = devices.len().saturating_sub(DEVICE_ROWS);
    if left_out > 0 {
        devices.sort_by_key(|(_, it)| Reverse((it.device_type != "cpu", it.peak_requested_bytes)));
    }
    let heading = [
        if paths.is_some() { "file" } else { "rank" },
        "device",
        "requested",
        "reserved",
        "steps",
        "events",
    ];
    let mut rows = vec![heading.map(|title| paint(DIM, title)).to_vec()];
    rows.extend(devices.iter().take(DEVICE_ROWS).map(|&(place, device)| {
        vec![
            paths.as_ref().map_or(device.rank.to_string(), |paths| file_name(paths[place])),
            device.device_name(),
            size::format(device.peak_requested_bytes),
            size::format(device.peak_reserved_bytes),
            number(device.steps),
            number(device.events),
        ]
    }));
    let more =
        (left_out > 0).then(|| format!("  {}\n", paint(DIM, &format!("and {left_out} more"))));
    table(rows, &[0, 2, 3, 4, 5][usize::from(paths.is_some())..]) + &more.unwrap_or_default()
}

fn notes(notes: &[String]) -> String {
    let more = notes.len().saturating_sub(NOTES);
    let more = (more > 0).then(|| format!("`memgauge report --json` lists {more} more."));
    notes.iter().take(NOTES).chain(&more).map(|note| paragraph(&clean(note))).collect()
}
