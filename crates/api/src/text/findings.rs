//! Findings and notes.

use memgauge_analysis::{Evidence, Finding};

use super::layout::{BAD, WARNING, WIDTH, clean, paint, paragraph, paragraph_of_width};

const NOTES: usize = 6;

/// The first finding of each kind, and how many more there are.
pub fn findings<'a>(all: impl IntoIterator<Item = &'a Finding>, with_ranks: bool) -> String {
    findings_of_width(all, with_ranks, WIDTH)
}

pub fn findings_of_width<'a>(
    all: impl IntoIterator<Item = &'a Finding>,
    with_ranks: bool,
    width: usize,
) -> String {
    let describe = |same: &[&Finding]| {
        let (first, more) = (same[0], same.len() - 1);
        let title = paint(if first.evidence.is_fatal() { BAD } else { WARNING }, first.kind);
        let rank = match with_ranks && first.evidence.rank().is_none() {
            true => format!(" (rank {})", first.rank),
            false => String::new(),
        };
        let others = match *first.evidence {
            _ if more == 0 => String::new(),
            Evidence::Leak(_) => " `memgauge leaks` lists the others.".to_owned(),
            _ => format!(" --json lists {more} more of this kind."),
        };
        paragraph_of_width(&format!("{title}{rank}: {}{others}", clean(&first.message)), width)
    };
    let all: Vec<_> = all.into_iter().collect();
    all.chunk_by(|a, b| a.kind == b.kind).map(describe).collect()
}

pub fn notes(notes: &[String]) -> String {
    let more = notes.len().saturating_sub(NOTES);
    let more = (more > 0).then(|| format!("`memgauge report --json` lists {more} more."));
    notes.iter().take(NOTES).chain(&more).map(|note| paragraph(&clean(note))).collect()
}
