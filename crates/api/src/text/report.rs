//! `report` and `peak`. The verdict comes first, and a report fits one screen.

use memgauge_analysis::messages::headlines::{self, FitFigures, FitVerdict, KINDS_ARE_INFERRED};
use memgauge_analysis::messages::{self, counted};
use memgauge_analysis::{
    Cause, DeviceReport, Evidence, Finding, Grouping, Holder, NamedDevice, OomCause, Outcome,
    Report, Run,
};
use memgauge_units::size;

use super::findings::{findings, notes};
use super::holders::holders;
use super::layout::{
    BAD, BOLD, DIM, GOOD, WARNING, clean, join, labelled, paint, paragraph, table,
};
use super::logs::logs;
use super::picture::picture;
use super::ranks::devices;

const REPORT_HOLDERS: usize = 8;
const PEAK_HOLDERS: usize = 40;
const CULPRITS: usize = 3;
const CAUSES: usize = 2;

/// The text of `memgauge report`.
pub fn report(run: &Run) -> String {
    // A recording shows all that a log does, and more.
    if run.is_empty() && !run.logs.is_empty() {
        return logs(&run.logs);
    }
    let report = run.report();
    let Some(lead) = run.lead() else {
        return join([
            paragraph(&paint(BOLD, headlines::NO_MEMORY)) + &outcome(&report),
            findings(&report.findings, run.has_ranks()),
            notes(&report.other_notes),
        ]);
    };
    let causes = lead.report.fatal_oom().map_or(&[][..], |oom| &oom.causes);
    let is_said_elsewhere = |finding: &Finding| {
        lead.is_subject_of(finding)
            && match *finding.evidence {
                Evidence::OutOfMemory(_) => true,
                // Every job that fills its device has made the allocator release its cache.
                Evidence::Retries(_) => !causes.is_empty(),
                Evidence::Leak(_) => causes.iter().take(CAUSES).any(|cause| cause.is_growth),
                // The leak of those graphs gives the same rate, holder and cure.
                Evidence::HostGrowth(ref growth) if growth.workers.is_none() => {
                    report.findings.iter().any(|other| {
                        other.file == finding.file
                            && matches!(&*other.evidence, Evidence::Leak(leak) if leak.host_bytes_per_step > Some(leak.bytes_per_step))
                    })
                }
                _ => false,
            }
    };
    join([
        verdict(run, &lead, &report),
        findings(report.findings.iter().filter(|it| !is_said_elsewhere(it)), run.has_ranks()),
        picture(lead.report),
        largest_holders(lead.report),
        lead.advice().into_iter().map(|advice| paragraph(&clean(advice))).collect(),
        devices(run, &report),
        notes(&remarks(&report, lead.report)),
    ])
}

/// The text of `memgauge peak`, which is about the device that the report leads with.
pub fn peak(run: &Run, by: Grouping) -> String {
    let (summary, peak) = (run.report(), run.peak(by));
    let (Some(index), Some(lead)) = (run.lead_index(), run.lead()) else {
        return report(run);
    };
    let mut remarks = summary.other_notes.clone();
    if lead.report.kinds_inferred && by == Grouping::Kind {
        remarks.push(KINDS_ARE_INFERRED.to_owned());
    }
    let folded = run.folded_layers().filter(|_| by == Grouping::Layer);
    let rows = folded.unwrap_or(&peak.devices[index].holders);
    if rows.len() < peak.devices[index].holders.len() {
        remarks.push(headlines::LAYERS_ARE_FOLDED.to_owned());
    }
    let lacks_facts = rows.iter().all(|it| it.facts.shape.is_none() && it.facts.layer.is_none());
    if lacks_facts && matches!(by, Grouping::Layer | Grouping::Tensor) {
        remarks.push(headlines::NO_SHAPES_OR_LAYERS.to_owned());
    }
    if summary.devices.len() > 1 {
        let others = counted(summary.devices.len() as u64 - 1, "other device");
        let or = if summary.files.len() > 1 { ", or name one file" } else { "" };
        remarks.insert(0, format!("To see the {others}, add --json{or}."));
    }
    let gaps = summary.findings.iter();
    let gaps =
        gaps.filter(|it| matches!(*it.evidence, Evidence::Killed(_) | Evidence::Truncated(_)));
    join([
        paragraph(&paint(BOLD, &clean(&lead.peak())))
            + &if summary.outcome == Outcome::Finished { String::new() } else { outcome(&summary) },
        findings(gaps, run.has_ranks()),
        holders(rows, PEAK_HOLDERS, by, true),
        notes(&remarks),
    ])
}

fn verdict(run: &Run, lead: &NamedDevice<'_>, report: &Report) -> String {
    let device = lead.report;
    // A dry run gives its headroom in a table of its own.
    let headroom =
        device.headroom_bytes.filter(|_| device.fit.is_none() && device.is_accelerator());
    let headline = clean(&lead.headline());
    let headline = paragraph(&match (device.fatal_oom(), headroom) {
        (Some(_), _) => paint(BAD, &headline),
        (None, Some(bytes)) => paint(BOLD, &format!("{headline} {}", headlines::headroom(bytes))),
        (None, None) => paint(BOLD, &headline),
    });
    let start = match dry_run_verdict(run, lead, report) {
        Some(verdict) => verdict + &headline,
        None => headline + &outcome(report),
    };
    let Some(oom) = &device.last_oom else { return start };
    let survived = lead.survived_failures().map(|sentence| paragraph(&sentence));
    let causes = oom.causes.iter().take(if oom.survived { 1 } else { CAUSES });
    let causes = ["Cause:", "Also:"].into_iter().zip(causes).map(|(label, it)| cause(label, it));
    let start = start + &survived.unwrap_or_default();
    let best = device.best_cure.iter().map(|cure| {
        let text = format!("{} {}", cure.words.action, cure.words.effect);
        labelled(GOOD.bold(), "Best:", &clean(&text))
    });
    join([start].into_iter().chain(causes).chain(best).chain([paragraph(&clean(&oom.message))]))
}

fn cause(label: &str, cause: &Cause) -> String {
    labelled(WARNING, label, &clean(&cause.explanation))
        + &labelled(GOOD.bold(), "Fix:", &clean(&cause.fix))
}

/// Whether the job fits, and the sum that shows it.
fn dry_run_verdict(run: &Run, lead: &NamedDevice<'_>, report: &Report) -> Option<String> {
    let (device, verdict) = (lead.report, lead.fit_verdict(run)?);
    let (fit, capacity) = device.fit.as_ref().zip(device.capacity_bytes)?;
    let style = match verdict {
        FitVerdict::Fits => GOOD.bold(),
        FitVerdict::DoesNotFit => BAD,
        _ => WARNING,
    };
    let figures = FitFigures {
        capacity,
        spare: fit.spare_bytes,
        needed: fit.needed_bytes,
        needed_at_least: fit.needed_at_least,
    };
    let headline = headlines::fit(verdict, device.name.as_deref(), figures);
    let headline = paragraph(&paint(style, &clean(&headline)))
        + &run
            .guess_note()
            .into_iter()
            .chain(fit.basis())
            .map(|note| paragraph(&clean(&note)))
            .collect::<String>();
    if device.fatal_oom().is_some() {
        return Some(headline);
    }
    let caveat = match (fit.fits, report.outcome) {
        (Some(true), Outcome::Stopped) => paragraph(&headlines::fit_covers(device.steps)),
        _ => String::new(),
    };
    let sum = [
        (device.peak_reserved_bytes, "reserved by PyTorch at its peak"),
        (fit.overhead_bytes, "allowed for the CUDA context and NCCL (--overhead)"),
        (fit.spare_bytes, "free at that peak"),
        (capacity, "on the device"),
    ];
    let rows = sum.map(|(bytes, what)| vec![size::format(bytes), paint(DIM, what)]);
    Some(format!("{headline}{}{caveat}\n{}\n", outcome(report), table(rows.to_vec(), &[0])))
}

/// The line on how the job ended.
fn outcome(report: &Report) -> String {
    let Some(message) = report.outcome_message.as_deref().map(clean) else { return String::new() };
    paragraph(&match report.outcome {
        Outcome::Finished | Outcome::Stopped => message,
        Outcome::Failed | Outcome::Killed => paint(BAD, &message),
        Outcome::Running | Outcome::Unknown => paint(WARNING, &message),
    })
}

/// The holders at the failure that ended the job, or else at the peak.
fn largest_holders(device: &DeviceReport) -> String {
    let titled = |title: &str, all, limit| {
        format!("  {}\n{}", paint(DIM, title), holders(all, limit, Grouping::Line, false))
    };
    let Some(oom) = device.fatal_oom() else {
        return holders(&device.holders, REPORT_HOLDERS, Grouping::Line, false) + &kinds(device);
    };
    let live = format!("{} was live at the failure:", size::format(oom.requested_bytes));
    let title = match oom.typed_cause {
        OomCause::Fragmented => "Unused cache, by the line whose blocks keep it from being freed:",
        _ => "Freed tensors that were waiting for another stream:",
    };
    match oom.culprits.is_empty() {
        true => titled(&live, &oom.holders, REPORT_HOLDERS),
        false => join([
            titled(title, &oom.culprits, CULPRITS),
            titled(&live, &oom.holders, REPORT_HOLDERS - CULPRITS),
        ]),
    }
}

/// If one line holds most of the peak in several kinds, its row cannot show them, so this does.
fn kinds(device: &DeviceReport) -> String {
    let DeviceReport { holders, kinds, peak_requested_bytes: peak, .. } = device;
    let hides_kinds = |it: &Holder| it.bytes > peak / 2 && (it.mixed || it.kind.is_none());
    let large = kinds.iter().filter(|kind| kind.name.is_some() && kind.bytes > peak / 100);
    let shares: Vec<_> = large
        .map(|kind| format!("{} {}", messages::origin(kind), size::format(kind.bytes)))
        .collect();
    match holders.first().is_some_and(hides_kinds) && shares.len() > 1 {
        true => format!("\n{}", paragraph(&format!("By kind: {}.", shares.join(", ")))),
        false => String::new(),
    }
}

fn remarks(report: &Report, device: &DeviceReport) -> Vec<String> {
    let mut remarks = report.other_notes.clone();
    remarks.extend(device.possible_saving.clone().filter(|_| !device.has_much_room()));
    let has_stall = report.findings.iter().any(|it| matches!(*it.evidence, Evidence::GcStall(_)));
    // Ignore pauses that add up to under 0.5% of the job's time, or to under 10 ms.
    if let Some(gc) = &report.gc
        && !has_stall
        && !device.simulated
        && gc.lost_us >= (gc.elapsed_us / 200).max(10_000)
    {
        remarks.push(headlines::gc_time(gc.lost_us, gc.elapsed_us));
    }
    if device.kinds_inferred && device.holders.iter().any(|holder| holder.site.is_some()) {
        remarks.push(KINDS_ARE_INFERRED.to_owned());
    }
    remarks
}
