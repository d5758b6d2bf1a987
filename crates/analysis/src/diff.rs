//! How two peaks differ, site by site, although lines have moved and paths have changed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::{Attribution, DevicePeak, Holder, Site, Unreadable};

/// Past this many pairs, a function's lines are matched in order without a search.
const MAX_PAIRS: usize = 1 << 20;

/// What `memgauge diff` says, of the device that each report leads with.
#[derive(Debug, Clone, Serialize)]
pub struct Diff {
    /// [`crate::SCHEMA`].
    pub schema: u32,
    /// The first, without its holders.
    pub before: DevicePeak,
    /// The second.
    pub after: DevicePeak,
    /// The change in the requested peak.
    pub delta_bytes: i64,
    /// Each site whose bytes at the peak differ, the largest change first.
    pub changes: Vec<Change>,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// As in the report.
    pub unreadable: Vec<Unreadable>,
}

/// One site's bytes at both peaks.
#[derive(Debug, Clone, Serialize)]
pub struct Change {
    /// After less before.
    pub delta_bytes: i64,
    /// 0 if it is new.
    pub before_bytes: u64,
    /// 0 if it is gone.
    pub after_bytes: u64,
    /// Whether there is a site, or why not.
    pub attribution: Attribution,
    /// Where it is now, or was if it is gone.
    pub site: Option<Site>,
    /// The same for the library lines that it called into.
    pub inside: Vec<Change>,
    /// For sentences.
    #[serde(skip)]
    pub place: String,
}

pub fn delta(before: u64, after: u64) -> i64 {
    (i128::from(after) - i128::from(before)).clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64
}

/// The last `depth` parts of a holder's path, and its function without its class.
fn key(holder: &Holder, depth: usize) -> (Attribution, Vec<&str>, &str) {
    let site = holder.site.as_ref();
    let parts = site.iter().flat_map(|it| it.file.rsplit(['/', '\\'])).take(depth).collect();
    let function = site.and_then(|it| it.function.as_deref()?.rsplit('.').next());
    (holder.attribution, parts, function.unwrap_or_default())
}

pub fn changes(before: &[Holder], after: &[Holder]) -> Vec<Change> {
    let mut left: [Vec<&Holder>; 2] = [before, after].map(|it| it.iter().collect());
    let mut pairs = Vec::new();
    // Functions are paired by as much of their path as both sides share. A file may even be renamed.
    for depth in [usize::MAX, 3, 2, 1, 0] {
        let mut functions = BTreeMap::<_, [Vec<&Holder>; 2]>::new();
        for (side, holders) in std::mem::take(&mut left).into_iter().enumerate() {
            holders
                .into_iter()
                .for_each(|it| functions.entry(key(it, depth)).or_default()[side].push(it));
        }
        for mut sides in functions.into_values() {
            if sides.iter().any(Vec::is_empty) {
                left.iter_mut().zip(sides).for_each(|(left, side)| left.extend(side));
                continue;
            }
            sides.iter_mut().for_each(|side| side.sort_by_key(|it| &it.site));
            pairs.extend(align(&sides[0], &sides[1]));
        }
    }
    pairs.extend(left[0].iter().map(|&it| (Some(it), None)));
    pairs.extend(left[1].iter().map(|&it| (None, Some(it))));

    let change = |(before, after): Pair<'_>| {
        let [before_bytes, after_bytes] = [before, after].map(|it| it.map_or(0, |it| it.bytes));
        let holder = after.or(before).filter(|_| before_bytes != after_bytes)?;
        let [was, is] = [before, after].map(|it| it.map_or(&[][..], |it| &it.inside));
        Some(Change {
            delta_bytes: delta(before_bytes, after_bytes),
            before_bytes,
            after_bytes,
            attribution: holder.attribution,
            site: holder.site.clone(),
            inside: changes(was, is),
            place: holder.place(),
        })
    };
    let mut changes: Vec<_> = pairs.into_iter().filter_map(change).collect();
    changes.sort_by_key(|it| Reverse(it.delta_bytes.unsigned_abs()));
    changes
}

type Pair<'a> = (Option<&'a Holder>, Option<&'a Holder>);

/// Pairs the lines of one function, keeping their order, so that the least memory has changed.
fn align<'a>(before: &[&'a Holder], after: &[&'a Holder]) -> Vec<Pair<'a>> {
    if before.len().saturating_mul(after.len()) > MAX_PAIRS {
        let pair = |place| (before.get(place).copied(), after.get(place).copied());
        return (0..before.len().max(after.len())).map(pair).collect();
    }
    // Among equal sizes, what else is known of two lines breaks the tie.
    let apart = |holder: &Holder| u128::from(holder.bytes) * 8 + 4;
    let together = |a: &Holder, b: &Holder| {
        let code = |it: &Holder| it.site.as_ref().and_then(|it| it.code.clone());
        let inner =
            |it: &Holder| it.inside.first().and_then(|it| it.site.as_ref()?.function.clone());
        let unlike =
            [a.blocks != b.blocks, a.kind != b.kind, inner(a) != inner(b), code(a) != code(b)];
        u128::from(a.bytes.abs_diff(b.bytes)) * 8 + unlike.iter().filter(|&&it| it).count() as u128
    };
    // The least cost of the lines from each two places on, and the first move towards it.
    let mut best = vec![vec![(0, (0, 0)); after.len() + 1]; before.len() + 1];
    for row in (0..=before.len()).rev() {
        for column in (0..=after.len()).rev() {
            let (a, b) = (before.get(row), after.get(column));
            let moves = [
                a.zip(b).map(|(a, b)| (together(a, b), (1, 1))),
                a.map(|a| (apart(a), (1, 0))),
                b.map(|b| (apart(b), (0, 1))),
            ];
            let costs = moves.into_iter().flatten().map(|(cost, (down, right))| {
                (cost + best[row + down][column + right].0, (down, right))
            });
            best[row][column] = costs.min_by_key(|it| it.0).unwrap_or_default();
        }
    }
    let (mut row, mut column, mut pairs) = (0, 0, Vec::new());
    while row < before.len() || column < after.len() {
        let (down, right) = best[row][column].1;
        pairs.push(((down == 1).then(|| before[row]), (right == 1).then(|| after[column])));
        (row, column) = (row + down, column + right);
    }
    pairs
}
