//! Who holds the memory that is live at a moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use memgauge_trace::{StackId, State};
use serde::Serialize;

use crate::site::{Site, Sites};

const MAX_INSIDE: usize = 8;

/// How much is known of where some memory was allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Attribution {
    /// It has a site.
    Site,
    /// It was live before the history begins, and has no stack.
    BeforeHistory,
    /// Its stack has no Python frame.
    NoStack,
    /// The capture left it out of a list of live blocks, to stay under its size cap.
    Unlisted,
}

/// Live memory from one place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Holder {
    /// Requested bytes.
    pub bytes: u64,
    /// How many allocations.
    pub blocks: u64,
    /// Whether there is a site, or why not.
    pub attribution: Attribution,
    /// The place.
    pub site: Option<Site>,
    /// The largest shares of it by the line in a library that the site called into.
    pub inside: Vec<Holder>,
}

/// What to add holders up by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    /// The site's line.
    Line,
    /// The site's file.
    File,
}

impl Grouping {
    /// Every grouping with its name.
    pub const ALL: [(&str, Self); 2] = [("line", Self::Line), ("file", Self::File)];

    /// The grouping called `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|it| it.0 == name).map(|it| it.1)
    }
}

/// The holders by line, largest first. Their bytes add up to the state's requested bytes.
pub fn of(state: &State, sites: &mut Sites<'_>) -> Vec<Holder> {
    let mut sums = HashMap::<_, (u64, u64)>::default();
    let mut unlisted = state.usage.requested;
    for block in state.blocks.values() {
        let frames = sites.frames(block.stack);
        let attribution = match frames[0] {
            Some(_) => Attribution::Site,
            None if block.inherited && block.stack == StackId::EMPTY => Attribution::BeforeHistory,
            None => Attribution::NoStack,
        };
        let sum = sums.entry((attribution, frames)).or_default();
        *sum = (sum.0.saturating_add(block.size), sum.1 + 1);
        unlisted = unlisted.saturating_sub(block.size);
    }
    if unlisted > 0 {
        sums.insert((Attribution::Unlisted, [None; 2]), (unlisted, 0));
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|&(key, (bytes, _))| (Reverse(bytes), key));
    let holders = sums.into_iter().map(|((attribution, frames), (bytes, blocks))| {
        let [site, inner] = frames.map(|frame| frame.map(|frame| sites.describe(frame)));
        let holder = |site, inside| Holder { bytes, blocks, attribution, site, inside };
        holder(site, inner.map(|inner| holder(Some(inner), Vec::new())).into_iter().collect())
    });
    let mut holders = group(holders.collect(), Grouping::Line);
    holders.iter_mut().for_each(|holder| holder.inside.truncate(MAX_INSIDE));
    holders
}

/// Adds up holders that are the same under `grouping`, and puts the largest first.
pub fn group(holders: Vec<Holder>, grouping: Grouping) -> Vec<Holder> {
    let mut groups = BTreeMap::<_, Holder>::new();
    for mut holder in holders {
        if let (Grouping::File, Some(site)) = (grouping, &mut holder.site) {
            (site.line, site.function, site.code) = (None, None, None);
        }
        // Autograd nodes have no lines, and are told apart by name.
        let place = holder
            .site
            .as_ref()
            .map(|it| (it.file.clone(), it.line.ok_or_else(|| it.function.clone())));
        groups
            .entry((holder.attribution, place))
            .and_modify(|sum| {
                sum.bytes = sum.bytes.saturating_add(holder.bytes);
                sum.blocks += holder.blocks;
                sum.inside.append(&mut holder.inside);
            })
            .or_insert(holder);
    }
    let mut holders: Vec<_> = groups.into_values().collect();
    for holder in &mut holders {
        holder.inside = group(std::mem::take(&mut holder.inside), grouping);
    }
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders
}
