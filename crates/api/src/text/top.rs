//! `top`.

use std::path::Path;

use memgauge_analysis::messages::counted;
use memgauge_analysis::{Evidence, Gauge, Grouping, Outcome, RankStatus, Run};
use memgauge_units::size::{format, grouped};
use textwrap::core::display_width;

use super::findings::findings_of_width;
use super::holders::holders;
use super::layout::{
    ACCENT, BAD, BOLD, DIM, WARNING, WIDTH, clean, join, paint, paragraph, sparkline, table,
};

const HOLDERS: usize = 6;

/// A narrow terminal loses these columns, in this order.
const LEAST_NEEDED_COLUMNS: [&str; 4] = ["GC", "reserved", "outside", "host"];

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
    /// The width of the terminal, if the text goes to one.
    pub width: Option<usize>,
}

/// The text of `memgauge top`.
pub fn top(screen: &Screen<'_>) -> String {
    let Screen { ranks, selected, examined, rows, width } = *screen;
    let width = width.unwrap_or(usize::MAX);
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
        fitted_table(lines, width) + &more.unwrap_or_default(),
        examined.map(|run| details(run, width.min(WIDTH))).unwrap_or_default(),
    ])
}

/// Leaves columns out until the table fits.
fn fitted_table(mut rows: Vec<Vec<String>>, width: usize) -> String {
    let layout = |rows: &[Vec<String>]| table(rows.to_vec(), &Vec::from_iter(1..rows[0].len() - 1));
    for name in LEAST_NEEDED_COLUMNS {
        let column = rows[0].iter().position(|heading| *heading == paint(DIM, name));
        if let Some(column) =
            column.filter(|_| layout(&rows).lines().any(|it| display_width(it) > width))
        {
            rows.iter_mut().for_each(|row| _ = row.remove(column));
        }
    }
    layout(&rows)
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
fn details(run: &Run, width: usize) -> String {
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
        findings_of_width(found, false, width),
        format!("{title}\n{}", holders(largest, HOLDERS, Grouping::Line, false)),
    ])
}
