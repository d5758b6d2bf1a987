//! Who holds the memory that is live at a moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use memgauge_trace::StackId;
use serde::Serialize;

use crate::kinds::{Kind, Live};
use crate::site::{Site, Sites};
use crate::total;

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
    /// It is a module, a kind or a phase, which has a name and no one site.
    Group,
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
    /// The name of a group.
    pub name: Option<String>,
    /// The kind of more than half of it, if there is one.
    pub kind: Option<Kind>,
    /// Whether over a tenth of it is of other kinds.
    #[serde(skip)]
    pub mixed: bool,
    /// Its shares, largest first: a group's by site, and a site's by the library line that it called into.
    pub inside: Vec<Holder>,
}

/// Keeps the first `limit` holders, and the largest shares of each.
pub fn abridge(holders: &mut Vec<Holder>, limit: usize) {
    holders.truncate(limit);
    holders.iter_mut().for_each(|it| abridge(&mut it.inside, MAX_INSIDE));
}

impl Holder {
    /// Its site or its name, or why it has neither, for a sentence.
    pub fn place(&self) -> String {
        match (&self.site, &self.name, self.attribution) {
            (Some(site), ..) => site.place(),
            (_, Some(name), _) => name.replace('_', " "),
            (.., Attribution::BeforeHistory) => "before the recording".to_owned(),
            _ => "code with no Python stack".to_owned(),
        }
    }
}

/// What to add holders up by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    /// The site's line.
    Line,
    /// The site's file.
    File,
    /// The innermost module.
    Module,
    /// What it is for.
    Kind,
    /// The part of a step in which it was allocated.
    Phase,
}

impl Grouping {
    /// Every grouping with its name.
    pub const ALL: [(&str, Self); 5] = [
        ("line", Self::Line),
        ("file", Self::File),
        ("module", Self::Module),
        ("kind", Self::Kind),
        ("phase", Self::Phase),
    ];

    /// The grouping called `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|it| it.0 == name).map(|it| it.1)
    }
}

/// The holders by line, largest first. With `requested`, their bytes add up to that.
pub fn by_line<'a>(
    blocks: impl IntoIterator<Item = &'a Live>,
    requested: Option<u64>,
    sites: &mut Sites<'_>,
) -> Vec<Holder> {
    let mut sums = HashMap::<_, (u64, u64)>::default();
    let mut kinds = HashMap::<_, BTreeMap<Kind, u64>>::default();
    for Live { life, kind, .. } in blocks {
        let frames = sites.frames(life.stack);
        let attribution = match frames[0] {
            Some(_) => Attribution::Site,
            None if life.inherited && life.stack == StackId::EMPTY => Attribution::BeforeHistory,
            None => Attribution::NoStack,
        };
        let sum = sums.entry((attribution, frames)).or_default();
        *sum = (sum.0.saturating_add(life.size), sum.1 + 1);
        // Of the site, and of its share.
        for frames in [[frames[0], None], frames].into_iter().take(1 + frames[1].iter().len()) {
            let bytes = kinds.entry((attribution, frames)).or_default().entry(*kind).or_default();
            *bytes = bytes.saturating_add(life.size);
        }
    }
    let unlisted = requested.unwrap_or(0).saturating_sub(total(sums.values().map(|it| it.0)));
    if unlisted > 0 {
        sums.insert((Attribution::Unlisted, [None; 2]), (unlisted, 0));
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|&(key, (bytes, _))| (Reverse(bytes), key));
    let holders = sums.into_iter().map(|((attribution, frames), (bytes, blocks))| {
        let [site, inner] = frames.map(|frame| frame.map(|frame| sites.describe(frame)));
        let holder = |site, frames, inside| {
            let (kind, mixed) =
                kinds.get(&(attribution, frames)).map(main_kind).unwrap_or_default();
            Holder { bytes, blocks, attribution, site, name: None, kind, mixed, inside }
        };
        let inside = inner.map(|inner| holder(Some(inner), frames, Vec::new()));
        holder(site, [frames[0], None], inside.into_iter().collect())
    });
    group(holders.collect(), Grouping::Line)
}

/// A holder's `kind` and `mixed`.
fn main_kind(bytes: &BTreeMap<Kind, u64>) -> (Option<Kind>, bool) {
    let all = total(bytes.values().copied());
    let main = bytes.iter().find(|it| *it.1 > all / 2);
    (main.map(|it| *it.0), main.is_some_and(|it| all - it.1 > all / 10))
}

/// The holders by module, kind or phase, largest first. Their bytes add up to `requested`.
pub fn by_name(
    blocks: &[Live],
    requested: u64,
    by: Grouping,
    sites: &mut Sites<'_>,
) -> Vec<Holder> {
    let mut groups = BTreeMap::<&str, Vec<&Live>>::new();
    for block in blocks {
        let before = Kind::BeforeRecording.name();
        let name = match by {
            Grouping::Kind => block.kind.name(),
            Grouping::Phase => block.phase.map_or(before, |it| it.name()),
            _ => block.module.as_deref().unwrap_or(block.phase.map_or(before, |_| "no_module")),
        };
        groups.entry(name).or_default().push(block);
    }
    let holder = |(name, blocks): (&str, Vec<&Live>)| {
        let mut inside = by_line(blocks.iter().copied(), None, sites);
        abridge(&mut inside, MAX_INSIDE);
        let mut kinds = BTreeMap::<Kind, u64>::new();
        for block in &blocks {
            let bytes = kinds.entry(block.kind).or_default();
            *bytes = bytes.saturating_add(block.life.size);
        }
        let (kind, mixed) = main_kind(&kinds);
        Holder {
            bytes: total(blocks.iter().map(|it| it.life.size)),
            blocks: blocks.len() as u64,
            attribution: Attribution::Group,
            site: None,
            name: Some(name.to_owned()),
            kind,
            mixed,
            inside,
        }
    };
    let mut holders: Vec<_> = groups.into_iter().map(holder).collect();
    let unlisted = requested.saturating_sub(total(holders.iter().map(|it| it.bytes)));
    holders.extend(by_line([], Some(unlisted), sites));
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders
}

/// Adds up holders that have the same line or file, and puts the largest first.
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
