//! `top`.

use std::path::Path;

use memgauge_analysis::messages::counted;
use memgauge_analysis::{Evidence, Gauge, Grouping, Outcome, RankStatus, Run};
use memgauge_units::size::{format, grouped};

use super::findings::findings;
use super::holders::holders;
use super::layout::{
    ACCENT, BAD, BOLD, DIM, WARNING, clean, join, paint, paragraph, sparkline, table,
};

const HOLDERS: usize = 6;

/// A table of ranks, of which one is selected.
pub struct Screen<'a> {
    /// Each process with its file, the worst first.
    pub ranks: &'a [(&'a Path, &'a RankStatus)],
    /// The row of the selected one.
    pub selected: usize,
    /// The analysis of that one, if it is ready.
    pub examined: Option<&'a Run>,
    /// How many rows of ranks there is room for.
    pub rows: usize,
}

/// The text of `memgauge top`.
pub fn top(screen: &Screen<'_>) -> String {
    let Screen { ranks, selected, examined, rows } = *screen;
    let first = (selected + 1).saturating_sub(rows.max(1));
    let heading = [
        "",
        "rank",
        "step",
        "live",
        "peak",
        "reserved",
        "headroom",
        "outside",
        "host",
        "GC",
        "peak by step",
    ];
    let shown = ranks.iter().enumerate().skip(first).take(rows.max(1));
    let lines = shown.map(|(row, (_, status))| line(status, row == selected));
    let lines: Vec<_> =
        [heading.map(|it| paint(DIM, it)).to_vec()].into_iter().chain(lines).collect();
    let hidden = ranks.len() + 1 - lines.len();
    let more = (hidden > 0)
        .then(|| paint(DIM, &format!("  and {}", counted(hidden as u64, "more rank"))) + "\n");
    join([
        paragraph(&paint(BOLD, &title(ranks))),
        table(lines, &[1, 2, 3, 4, 5, 6, 7, 8, 9]) + &more.unwrap_or_default(),
        examined.map(details).unwrap_or_default(),
    ])
}

fn state(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Running => "running",
        Outcome::Finished => "finished",
        Outcome::Stopped => "stopped",
        Outcome::Failed => "failed",
        Outcome::Killed => "killed",
        Outcome::Unknown => "ended or copied",
    }
}

/// Such as `train.py: 3 ranks running, 1 failed`.
fn title(ranks: &[(&Path, &RankStatus)]) -> String {
    let mut states: Vec<_> = ranks.iter().map(|(_, status)| state(status.outcome)).collect();
    states.sort_unstable();
    let counts = states
        .chunk_by(|a, b| a == b)
        .map(|same| format!("{} {}", counted(same.len() as u64, "rank"), same[0]));
    let program = ranks.first().and_then(|(_, status)| status.program.rsplit(['/', '\\']).next());
    let program = program.filter(|name| !name.is_empty()).map(|name| clean(name) + ": ");
    program.unwrap_or_default() + &Vec::from_iter(counts).join(", ")
}

fn line(status: &RankStatus, is_selected: bool) -> Vec<String> {
    let gauge = |gauge: Option<Gauge>| match gauge {
        Some(Gauge { bytes, is_rising: true }) => paint(WARNING, &format!("↑{}", format(bytes))),
        Some(Gauge { bytes, .. }) => format(bytes),
        None => "-".to_owned(),
    };
    let lowest = status.step_peaks.iter().min().copied().unwrap_or(0);
    let rises: Vec<_> = status.step_peaks.iter().map(|peak| Some(peak - lowest)).collect();
    let chart = sparkline(
        &rises[rises.len().saturating_sub(12)..],
        rises.iter().flatten().max().copied().unwrap_or(0),
    );
    vec![
        paint(ACCENT, if is_selected { ">" } else { "" }),
        status.rank.to_string(),
        grouped(status.steps),
        gauge(Some(status.live)),
        gauge(Some(status.peak)),
        gauge(Some(status.reserved)),
        status.headroom_bytes.map_or("-".to_owned(), format),
        gauge(status.outside),
        gauge(status.host),
        status
            .gc_pause_us
            .map_or("-".to_owned(), |micros| format!("{:.0} ms", micros as f64 / 1e3)),
        match status.outcome {
            outcome if outcome.is_failure() => paint(BAD, state(outcome)),
            _ => chart,
        },
    ]
}

/// The findings of one process, and what holds its memory.
fn details(run: &Run) -> String {
    let Some(lead) = run.lead() else { return String::new() };
    let report = run.report();
    // Only the latest events are read, so it is no news that the earlier ones are missing.
    let found = report.findings.iter().filter(|it| !matches!(*it.evidence, Evidence::Truncated(_)));
    let (when, largest) = match lead.report.fatal_oom() {
        Some(oom) => ("at its failure", &oom.holders),
        None => ("at its latest peak", &lead.report.holders),
    };
    let title = paint(DIM, &format!("  What {} holds {when}:", clean(&lead.name)));
    join([
        findings(found, false),
        format!("{title}\n{}", holders(largest, HOLDERS, Grouping::Line, false)),
    ])
}
