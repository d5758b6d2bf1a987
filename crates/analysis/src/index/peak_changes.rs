//! How two peaks differ, site by site, even if lines have moved and paths have changed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::block_facts::BlockFacts;
use super::holders::{Attribution, Holder};
use super::site::Site;

/// A function with more pairs of lines than this has its lines matched in order, with no search.
const MAX_PAIRS: usize = 1 << 20;

/// One site's bytes at two peaks.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Change {
    /// The bytes after, minus the bytes before.
    pub delta_bytes: i64,
    /// The bytes at the first peak, which are 0 for a new site.
    pub before_bytes: u64,
    /// The bytes at the second peak, which are 0 for a site that is gone.
    pub after_bytes: u64,
    /// Whether there is a site, or why there is none.
    pub attribution: Attribution,
    /// The site in the second run, or in the first if it is gone.
    pub site: Option<Site>,
    /// What most of the bytes had in common at the first peak.
    pub before: BlockFacts,
    /// The same for the second peak.
    pub after: BlockFacts,
    /// The changes of the library lines that the site called.
    pub inside: Vec<Change>,
}

/// `after` minus `before`, saturating.
pub fn delta(before: u64, after: u64) -> i64 {
    (i128::from(after) - i128::from(before)).clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64
}

/// How the code of two peaks is related.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    /// It may have been edited, so a line may be paired with another.
    Edited,
    /// It is the same, as on two ranks of one job.
    Same,
}

/// The sites whose bytes differ, the largest change first.
pub fn between(before: &[Holder], after: &[Holder], code: Code) -> Vec<Change> {
    let mut unpaired: [Vec<&Holder>; 2] = [before, after].map(|side| side.iter().collect());
    let mut pairs = Vec::new();
    // Functions are paired by as much of their path as both runs share. A file may even be renamed.
    for depth in [usize::MAX, 3, 2, 1, 0] {
        let mut functions = BTreeMap::<_, [Vec<&Holder>; 2]>::new();
        for (side, holders) in std::mem::take(&mut unpaired).into_iter().enumerate() {
            for holder in holders {
                let line =
                    holder.site.as_ref().and_then(|it| it.line).filter(|_| code == Code::Same);
                functions.entry((function_key(holder, depth), line)).or_default()[side]
                    .push(holder);
            }
        }
        for mut sides in functions.into_values() {
            if sides.iter().any(Vec::is_empty) {
                unpaired.iter_mut().zip(sides).for_each(|(unpaired, side)| unpaired.extend(side));
                continue;
            }
            sides.iter_mut().for_each(|side| {
                side.sort_by_key(|holder| (&holder.site, &holder.facts.forward_site))
            });
            pairs.extend(align(&sides[0], &sides[1]));
        }
    }
    let [gone, new] = unpaired;
    pairs.extend(gone.into_iter().map(|holder| [Some(holder), None]));
    pairs.extend(new.into_iter().map(|holder| [None, Some(holder)]));

    let change = |pair @ [before, after]: Pair<'_>| {
        let [before_bytes, after_bytes] = pair.map(|side| side.map_or(0, |holder| holder.bytes));
        let holder = after.or(before).filter(|_| before_bytes != after_bytes)?;
        let [inside_before, inside_after] = pair.map(|side| side.map_or(&[][..], |it| &it.inside));
        let [before, after] = pair.map(|side| side.map(|it| it.facts.clone()).unwrap_or_default());
        Some(Change {
            before,
            after,
            delta_bytes: delta(before_bytes, after_bytes),
            before_bytes,
            after_bytes,
            attribution: holder.attribution,
            site: holder.site.clone(),
            inside: between(inside_before, inside_after, code),
        })
    };
    let mut changes: Vec<_> = pairs.into_iter().filter_map(change).collect();
    changes.sort_by_key(|change| Reverse(change.delta_bytes.unsigned_abs()));
    changes
}

/// A holder in the first run and in the second.
type Pair<'a> = [Option<&'a Holder>; 2];

/// The last `depth` parts of a holder's path, and its function without the class.
fn function_key(holder: &Holder, depth: usize) -> (Attribution, Vec<&str>, &str) {
    let site = holder.site.as_ref();
    let parts = site.iter().flat_map(|site| site.file.rsplit(['/', '\\'])).take(depth).collect();
    let function = site.and_then(|site| site.function.as_deref()?.rsplit('.').next());
    (holder.attribution, parts, function.unwrap_or_default())
}

/// One move of an alignment: how many lines it takes from each run, and the cost of all the rest.
#[derive(Clone, Copy, Default)]
struct Move {
    cost: u128,
    before: usize,
    after: usize,
}

/// Pairs the lines of one function. It keeps their order, and minimises the bytes that change.
fn align<'a>(before: &[&'a Holder], after: &[&'a Holder]) -> Vec<Pair<'a>> {
    if before.len().saturating_mul(after.len()) > MAX_PAIRS {
        let pair = |row| [before.get(row).copied(), after.get(row).copied()];
        return (0..before.len().max(after.len())).map(pair).collect();
    }
    // A byte costs more than all other differences together, so those only break ties.
    let cost_alone = |holder: &Holder| u128::from(holder.bytes) * 8 + 4;
    let cost_paired = |a: &Holder, b: &Holder| {
        let code = |holder: &Holder| holder.site.as_ref()?.code.clone();
        let callee = |holder: &Holder| holder.inside.first()?.site.as_ref()?.function.clone();
        let differences =
            [a.blocks != b.blocks, a.kind != b.kind, callee(a) != callee(b), code(a) != code(b)];
        u128::from(a.bytes.abs_diff(b.bytes)) * 8 + differences.map(u128::from).iter().sum::<u128>()
    };
    let mut best = vec![vec![Move::default(); after.len() + 1]; before.len() + 1];
    for row in (0..=before.len()).rev() {
        for column in (0..=after.len()).rev() {
            let with_rest = |cost: u128, before: usize, after: usize| Move {
                cost: cost + best[row + before][column + after].cost,
                before,
                after,
            };
            let (a, b) = (before.get(row), after.get(column));
            let moves = [
                a.zip(b).map(|(a, b)| with_rest(cost_paired(a, b), 1, 1)),
                a.map(|a| with_rest(cost_alone(a), 1, 0)),
                b.map(|b| with_rest(cost_alone(b), 0, 1)),
            ];
            best[row][column] =
                moves.into_iter().flatten().min_by_key(|it| it.cost).unwrap_or_default();
        }
    }
    let (mut row, mut column, mut pairs) = (0, 0, Vec::new());
    while row < before.len() || column < after.len() {
        let next = best[row][column];
        pairs.push([
            (next.before == 1).then(|| before[row]),
            (next.after == 1).then(|| after[column]),
        ]);
        (row, column) = (row + next.before, column + next.after);
    }
    pairs
}
