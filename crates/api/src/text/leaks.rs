//! `leaks`.

use memgauge_analysis::{FindingKind, Leak, Leaks};
use memgauge_units::size;

use super::findings::{findings, notes};
use super::holders::place;
use super::layout::{ACCENT, BAD, DIM, GOOD, WARY, clip, counted, join, paint, paragraph, table};

const ROWS: usize = 30;

/// The text of `memgauge leaks`.
pub fn leaks(answer: &Leaks) -> String {
    let steps = counted(answer.steps, "step")
        + if answer.steps_inferred { ", found from the events" } else { "" };
    let headline = match answer.leaks.len() as u64 {
        0 if answer.conclusive => {
            paint(GOOD.bold(), &format!("No line leaks tensors over {steps}."))
        }
        0 => paint(WARY, "There is too little to go on."),
        count => paint(BAD, &format!("{} over {steps}.", counted(count, "leak"))),
    };
    let with_ranks = answer.findings.iter().any(|it| it.rank != 0);
    let first_leak = answer.findings.iter().filter(|it| it.kind == FindingKind::Leak).take(1);
    let others = answer.findings.iter().filter(|it| it.kind != FindingKind::Leak);

    let shown = &answer.leaks[..answer.leaks.len().min(ROWS)];
    let files: Vec<_> =
        shown.iter().filter_map(|it| Some(it.site.as_ref()?.file.as_str())).collect();
    let row = |leak: &Leak| {
        let device = match with_ranks {
            true => format!("rank {} {}", leak.rank, leak.device_type),
            false => leak.device_type.to_owned(),
        };
        let mut row = vec![size::format(leak.bytes_per_step), size::format(leak.bytes), device];
        row.extend(match &leak.site {
            Some(site) => [
                paint(ACCENT, &place(site, &files)),
                paint(
                    DIM,
                    &clip(site.code.as_ref().or(site.function.as_ref()).map_or("", |it| it), 48),
                ),
            ],
            None => [paint(DIM, "no Python stack"), String::new()],
        });
        row
    };
    let mut rows = vec![["a step", "so far", "on", "site", ""].map(|it| paint(DIM, it)).to_vec()];
    rows.extend(shown.iter().map(row));
    let more = answer.leaks.len() - shown.len();
    rows.extend((more > 0).then(|| {
        vec![String::new(), String::new(), paint(DIM, &format!("--json lists {more} more"))]
    }));
    join([
        paragraph(&headline),
        findings(first_leak.chain(others), with_ranks),
        if shown.is_empty() { String::new() } else { table(rows, &[0, 1]) },
        notes(&answer.notes),
    ])
}
