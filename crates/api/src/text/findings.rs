//! Findings and notes.

use memgauge_analysis::{Finding, FindingKind};

use super::layout::{BAD, WARY, clean, paint, paragraph};

const NOTES: usize = 6;

/// Its name in JSON, and its colour.
fn title(kind: FindingKind) -> String {
    paint(if kind.is_fatal() { BAD } else { WARY }, &kind.name())
}

/// The first finding of each kind, and how many more there are.
pub fn findings<'a>(all: impl IntoIterator<Item = &'a Finding>, with_ranks: bool) -> String {
    let describe = |same: &[&Finding]| {
        let first = same[0];
        let names_its_rank = matches!(first.kind, FindingKind::Imbalance | FindingKind::GcStall);
        let rank = if with_ranks && !names_its_rank {
            format!(" (rank {})", first.rank)
        } else {
            String::new()
        };
        let mut text = format!("{}{rank}: {}", title(first.kind), clean(&first.message));
        match (same.len() - 1, first.kind) {
            (0, _) => {}
            (_, FindingKind::Leak) => text += " `memgauge leaks` lists the others.",
            (more, _) => text += &format!(" --json lists {more} more of this kind."),
        }
        paragraph(&text)
    };
    let all: Vec<_> = all.into_iter().collect();
    all.chunk_by(|a, b| a.kind == b.kind).map(describe).collect()
}

pub fn notes(notes: &[String]) -> String {
    let more = notes.len().saturating_sub(NOTES);
    let more = (more > 0).then(|| format!("`memgauge report --json` lists {more} more."));
    notes.iter().take(NOTES).chain(&more).map(|note| paragraph(&clean(note))).collect()
}
