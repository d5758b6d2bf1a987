//! `diff` and `check`.

use memgauge_analysis::{Change, Check, Diff, Verdict};
use memgauge_units::size;

use super::findings::notes;
use super::holders::{marked, place};
use super::layout::{BAD, BOLD, DIM, GOOD, WARY, clean, clip, join, paint, paragraph, table};

const ROWS: usize = 30;
const INNER_ROWS: usize = 8;

/// Why there is no diff.
pub const NOTHING_TO_COMPARE: &str = "one of the two has no memory, so there is nothing to compare";

fn signed(delta: i64) -> String {
    format!("{}{}", if delta < 0 { '-' } else { '+' }, size::format(delta.unsigned_abs()))
}

/// The text of `memgauge diff`.
pub fn diff(diff: &Diff) -> String {
    let [before, after] =
        [&diff.before, &diff.after].map(|it| size::format(it.peak_requested_bytes));
    let headline = match (diff.delta_bytes, diff.changes.is_empty()) {
        (0, true) => format!("The peak is {after} in both, from the same lines."),
        (0, false) => format!("The peak is {after} in both."),
        (delta, _) => format!("The peak went from {before} to {after} ({}).", signed(delta)),
    };
    let shown = &diff.changes[..diff.changes.len().min(ROWS)];
    let all = shown.iter().flat_map(|it| it.inside.iter().take(INNER_ROWS).chain([it]));
    let files: Vec<_> = all.filter_map(|it| Some(it.site.as_ref()?.file.as_str())).collect();
    let row = |change: &Change, inner: bool| {
        let bytes = |bytes| if bytes == 0 { "-".to_owned() } else { size::format(bytes) };
        let delta =
            paint(if change.delta_bytes > 0 { BAD } else { GOOD }, &signed(change.delta_bytes));
        let mut row = vec![delta, bytes(change.before_bytes), bytes(change.after_bytes)];
        match &change.site {
            Some(site) => row.extend([
                marked(&place(site, &files), inner),
                paint(
                    DIM,
                    &clip(site.code.as_ref().or(site.function.as_ref()).map_or("", |it| it), 44),
                ),
            ]),
            None => row.push(paint(DIM, &change.place)),
        }
        row
    };
    let mut rows = vec![["change", "before", "after", "site"].map(|it| paint(DIM, it)).to_vec()];
    for change in shown {
        rows.push(row(change, false));
        // One line that holds most of the memory, like `trainer.train()`, tells little by itself.
        let holds_most = change.before_bytes > diff.before.peak_requested_bytes / 2
            || change.after_bytes > diff.after.peak_requested_bytes / 2;
        if holds_most {
            rows.extend(change.inside.iter().take(INNER_ROWS).map(|it| row(it, true)));
        }
    }
    let more = diff.changes.len() - shown.len();
    let more =
        (more > 0).then(|| format!("  {}\n", paint(DIM, &format!("--json lists {more} more"))));
    join([
        paragraph(&paint(BOLD, &headline)),
        if shown.is_empty() {
            String::new()
        } else {
            table(rows, &[0, 1, 2]) + &more.unwrap_or_default()
        },
        notes(&diff.notes),
    ])
}

/// The text of `memgauge check`.
pub fn check(check: &Check) -> String {
    let word = |passed, [yes, no, unknown]: [&str; 3]| match passed {
        Some(true) => paint(GOOD.bold(), yes),
        Some(false) => paint(BAD, no),
        None => paint(WARY, unknown),
    };
    let line = |it: &Verdict| {
        paragraph(&format!(
            "{} {}: {}",
            word(it.passed, ["ok", "FAILED", "undecided"]),
            it.name,
            clean(&it.message)
        ))
    };
    let headline =
        word(check.passed, ["Passed.", "Failed.", "Undecided: there is too little to go on."]);
    join([paragraph(&headline), check.checks.iter().map(line).collect()])
}
