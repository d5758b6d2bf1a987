//! `report` and `peak`. The verdict comes first, and a report fits one screen.

use memgauge_analysis::{
    DeviceReport, Finding, FindingKind, Focus, Grouping, Holder, NO_FORWARD_PASS, Outcome, Report,
    Run,
};
use memgauge_units::size;

use super::findings::{findings, notes};
use super::holders::holders;
use super::layout::{
    ACCENT, BAD, BOLD, DIM, GOOD, WARY, clean, counted, join, paint, paragraph, sparkline, table,
};
use super::ranks::devices;

const REPORT_HOLDERS: usize = 8;
const PEAK_HOLDERS: usize = 40;
const CULPRITS: usize = 3;

const INFERRED: &str = "Kinds are inferred from stacks and lifetimes.";

/// The text about one device.
struct Text<'a>(Focus<'a>);

impl<'a> std::ops::Deref for Text<'a> {
    type Target = Focus<'a>;

    fn deref(&self) -> &Focus<'a> {
        &self.0
    }
}

impl Text<'_> {
    /// What a dry run was for. Empty for any other.
    fn fit(&self, report: &Report) -> String {
        let (device, findings) = (self.device, &report.findings);
        let (Some(fit), Some(capacity)) = (&device.fit, device.capacity_bytes) else {
            return String::new();
        };
        let gpu = format!(
            "{} ({})",
            clean(device.name.as_deref().unwrap_or("GPU")),
            size::format(capacity)
        );
        let leaks = findings.iter().any(|it| {
            it.kind == FindingKind::Leak
                && it.device.is_some_and(|it| it.to_string() == device.device_name())
        });
        let fits = format!("It fits on {gpu}, with {} to spare", size::format(fit.spare_bytes));
        let headline = match fit.fits {
            Some(true) if !fit.saw_forward_pass => {
                paint(WARY, &format!("{NO_FORWARD_PASS} {fits}."))
            }
            Some(true) if leaks => paint(WARY, &format!("{fits}, until a leak uses that up.")),
            Some(true) => paint(GOOD.bold(), &format!("{fits}.")),
            Some(false) => paint(BAD, &format!("It does not fit on {gpu}.")),
            None => paint(WARY, &format!("No verdict for {gpu}.")),
        };
        let advice = match (fit.fits, report.outcome) {
            (Some(true), Outcome::Stopped) => paragraph(&format!(
                "That covers {}. A later evaluation or a longer batch may need more: raise --steps to reach it.",
                counted(device.steps, "step")
            )),
            (None, Outcome::Failed) => paragraph(
                "If it runs on a real GPU, it may rely on a value read back, which is always zero here.",
            ),
            _ => String::new(),
        };
        let caveat = outcome(report) + &advice;
        let sum = [
            (device.peak_reserved_bytes, "reserved by PyTorch at its peak"),
            (fit.overhead_bytes, "allowed for the CUDA context and NCCL (--overhead)"),
            (fit.spare_bytes, "free at that peak"),
            (capacity, "on the device"),
        ];
        let rows = sum.map(|(bytes, what)| vec![size::format(bytes), paint(DIM, what)]);
        format!("{}{caveat}\n{}\n", paragraph(&headline), table(rows.to_vec(), &[0]))
    }

    fn verdict(&self, report: &Report) -> String {
        let (device, mut text) = (self.device, self.fit(report));
        text += &paragraph(&match device.fatal_oom() {
            Some(_) => paint(BAD, &clean(&self.headline())),
            None => paint(BOLD, &clean(&(self.headline() + &self.headroom()))),
        });
        if device.fit.is_none() {
            text += &outcome(report);
        }
        if let Some(oom) = &device.last_oom {
            let failed = format!(
                "{} failed, and the job went on. The last was{} ({}). ",
                counted(device.ooms, "request"),
                self.when(oom.step).trim_start_matches(','),
                oom.cause_in_words(),
            );
            text += &paragraph(&format!(
                "{}{}",
                if oom.survived { &failed } else { "" },
                clean(&oom.message)
            ));
        }
        text
    }

    /// A dry run has its own sum.
    fn headroom(&self) -> String {
        let device = self.device;
        let room =
            device.headroom_bytes.filter(|_| device.fit.is_none() && device.device_type != "cpu");
        room.map(|it| format!(" Its headroom is {}.", size::format(it))).unwrap_or_default()
    }

    /// Whether the verdict has said it.
    fn covers(&self, finding: &Finding) -> bool {
        let oom = self.device.last_oom.as_ref();
        finding.rank == self.device.rank
            && oom.is_some_and(|it| finding.message.contains(&it.message))
    }

    /// Where one line holds most of the peak, in several kinds, its row cannot tell of them.
    fn kinds(&self) -> String {
        let DeviceReport { holders, kinds, peak_requested_bytes: peak, .. } = self.device;
        let hides = |it: &Holder| it.bytes > peak / 2 && (it.mixed || it.kind.is_none());
        let large = kinds.iter().filter(|it| it.name.is_some() && it.bytes > peak / 100);
        let shares: Vec<_> =
            large.map(|it| format!("{} {}", it.place(), size::format(it.bytes))).collect();
        match holders.first().is_some_and(hides) && shares.len() > 1 {
            true => format!("\n{}", paragraph(&format!("By kind: {}.", shares.join(", ")))),
            false => String::new(),
        }
    }

    fn holders(&self) -> String {
        let titled = |title: &str, all, limit| {
            format!("  {}\n{}", paint(DIM, title), holders(all, limit, "site", false))
        };
        let Some(oom) = self.device.fatal_oom() else {
            return holders(&self.device.holders, REPORT_HOLDERS, "site", false) + &self.kinds();
        };
        let live = format!("{} was live at the failure:", size::format(oom.requested_bytes));
        let title = match oom.cause {
            FindingKind::OomFragmented => "The unused memory, by the blocks that pin its segments:",
            _ => "Waiting for another stream:",
        };
        match oom.culprits.is_empty() {
            true => titled(&live, &oom.holders, REPORT_HOLDERS),
            false => join([
                titled(title, &oom.culprits, CULPRITS),
                titled(&live, &oom.holders, REPORT_HOLDERS - CULPRITS),
            ]),
        }
    }
}

/// The line on how the job ended.
fn outcome(report: &Report) -> String {
    let Some(message) = report.outcome_message.as_deref().map(clean) else { return String::new() };
    paragraph(&match report.outcome {
        Outcome::Finished | Outcome::Stopped => message,
        Outcome::Failed | Outcome::Killed => paint(BAD, &message),
        Outcome::Running | Outcome::Unknown => paint(WARY, &message),
    })
}

/// The text of `memgauge report`.
pub fn report(run: &Run) -> String {
    let report = run.report();
    let Some(focus) = run.lead().map(Text) else {
        let headline = paragraph(&paint(BOLD, "No memory was recorded.")) + &outcome(&report);
        return join([
            headline,
            findings(&report.findings, run.has_ranks()),
            notes(&report.other_notes),
        ]);
    };
    join([
        focus.verdict(&report),
        findings(report.findings.iter().filter(|it| !focus.covers(it)), run.has_ranks()),
        picture(focus.device),
        focus.holders(),
        focus.device.advice.iter().map(|it| paragraph(&clean(&it.message))).collect(),
        devices(run, &report),
        notes(&remarks(&report, focus.device)),
    ])
}

fn remarks(report: &Report, device: &DeviceReport) -> Vec<String> {
    let mut remarks = report.other_notes.clone();
    let has_stall = report.findings.iter().any(|it| it.kind == FindingKind::GcStall);
    if let Some(gc) = report
        .gc
        .as_ref()
        .filter(|it| !has_stall && it.lost_us >= (it.elapsed_us / 200).max(10_000))
    {
        let [lost, elapsed] = [gc.lost_us, gc.elapsed_us].map(|it| it as f64 / 1e6);
        remarks.push(format!("Python's collector took {lost:.2} s of the job's {elapsed:.1} s."));
    }
    let has_kinds = device.holders.iter().any(|it| it.site.is_some());
    remarks.extend((device.kinds_inferred && has_kinds).then(|| INFERRED.to_owned()));
    remarks
}

/// The text of `memgauge peak`, which is of the device that the report leads with.
pub fn peak(run: &Run, by: Grouping) -> String {
    let (summary, peak) = (run.report(), run.peak(by));
    let (Some(place), Some(focus)) = (run.worst(), run.lead()) else {
        return report(run);
    };
    let noun = match by {
        Grouping::Line => "site",
        Grouping::File => "file",
        _ => "group",
    };
    let mut remarks = summary.other_notes.clone();
    remarks.extend(
        focus.device.kinds_inferred.then(|| INFERRED.to_owned()).filter(|_| by == Grouping::Kind),
    );
    let gaps = summary
        .findings
        .iter()
        .filter(|it| matches!(it.kind, FindingKind::Killed | FindingKind::Truncated));
    if summary.devices.len() > 1 {
        let others = counted(summary.devices.len() as u64 - 1, "other device");
        let or = if summary.files.len() > 1 { ", or name one file" } else { "" };
        remarks.insert(0, format!("For the {others}, add --json{or}."));
    }
    join([
        paragraph(&paint(BOLD, &clean(&focus.peak())))
            + &if summary.outcome == Outcome::Finished { String::new() } else { outcome(&summary) },
        findings(gaps, run.has_ranks()),
        holders(&peak.devices[place].holders, PEAK_HOLDERS, noun, true),
        notes(&remarks),
    ])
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
