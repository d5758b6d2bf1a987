//! Which blocks a search selects, and their bytes over time.

use foldhash::HashMap;
use memgauge_trace::{FrameId, StackId};

use super::Scene;
use crate::index::kinds::Kind;
use crate::index::lifetimes::NEVER;

/// The bytes that one search selects, from each moment at which they change.
#[derive(Debug, Default)]
pub struct Matches {
    pub search: String,
    levels: Vec<(u64, u64)>,
}

impl Matches {
    /// The first moment from `first` to `last` with the most bytes, and those bytes.
    pub fn highest(&self, first: u64, last: u64) -> (u64, u64) {
        let (earlier, later) =
            self.levels.split_at(self.levels.partition_point(|it| it.0 <= first));
        let at_first = (first, earlier.last().map_or(0, |level| level.1));
        let within = later.iter().take_while(|level| level.0 <= last);
        within.fold(at_first, |best, &level| if level.1 > best.1 { level } else { best })
    }
}

impl Scene<'_> {
    /// Tells, for a block's row, whether it has every word of `search` in a frame or in its kind.
    pub(super) fn matcher(&self, search: &str) -> impl FnMut(usize) -> bool {
        let words: Vec<_> = search.split_whitespace().take(8).map(str::to_lowercase).collect();
        let (mut of_frames, mut of_stacks) =
            (HashMap::<FrameId, u8>::default(), HashMap::<StackId, u8>::default());
        let mut of_kinds = HashMap::<Kind, u8>::default();
        move |row| {
            if words.is_empty() {
                return true;
            }
            let (stack, kind) = (self.index.lifetimes[row].stack, self.index.kinds[row]);
            let of_frame = |frame| {
                *of_frames.entry(frame).or_insert_with(|| {
                    let frame = self.trace.stacks.frame(frame);
                    matching_words(
                        &words,
                        &format!("{}:{} {}", frame.file, frame.line, frame.function()),
                    )
                })
            };
            let in_stack = of_stacks.entry(stack).or_insert_with(|| {
                self.trace.stacks.walk(stack).map(of_frame).fold(0, |a, b| a | b)
            });
            let in_kind =
                of_kinds.entry(kind).or_insert_with(|| matching_words(&words, kind.name()));
            (*in_stack | *in_kind).count_ones() as usize == words.len()
        }
    }

    pub(super) fn matches(&self, search: &str) -> Matches {
        let (lifetimes, mut is_match) = (&self.index.lifetimes, self.matcher(search));
        let blocks = (0..lifetimes.len()).filter(|&row| is_match(row)).map(|row| &lifetimes[row]);
        let changes = blocks.flat_map(|it| [(it.from, true, it.size), (it.until, false, it.size)]);
        let mut changes: Vec<_> = changes.filter(|change| change.0 != NEVER).collect();
        changes.sort_unstable();
        let levels = changes.into_iter().scan(0u64, |live, (moment, is_new, size)| {
            *live = if is_new { live.saturating_add(size) } else { live.saturating_sub(size) };
            Some((moment, *live))
        });
        Matches { search: search.to_owned(), levels: levels.collect() }
    }
}

/// Sets a bit for each word that `text` contains. `a.py:3` does not match `a.py:31`.
fn matching_words(words: &[String], text: &str) -> u8 {
    let text = text.to_lowercase();
    let has = |word: &str| {
        let is_line = word.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok());
        text.match_indices(word).any(|(at, _)| !is_line || text[at + word.len()..].starts_with(' '))
    };
    (0..).zip(words).filter(|(_, word)| has(word)).fold(0, |bits, (bit, _)| bits | 1 << bit)
}
