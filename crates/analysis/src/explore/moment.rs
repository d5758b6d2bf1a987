//! What is live at a moment.

use std::cmp::Reverse;

use foldhash::HashMap;
use memgauge_trace::{Action, FrameId, StackId};
use serde::Serialize;

use super::{Axis, Scene};
use crate::kinds::Live;
use crate::site::{Owner, Sites};
use crate::{Attribution, Holder, Kind, Site, holders, total};

const MAX_HOLDERS: usize = 200;
const MAX_STACKS: usize = 25;
pub(super) const MAX_FRAMES: usize = 512;

/// A moment, and what to look for in it.
#[derive(Debug, Clone, Copy)]
pub struct Filter<'a> {
    /// Where events are gone, the nearest that was kept is taken.
    pub moment: u64,
    /// Keeps the blocks that have each word in a frame or in their kind. `train.py:3` is that line.
    pub search: &'a str,
}

/// One moment.
#[derive(Debug, Clone, Serialize)]
pub struct Moment {
    /// Which.
    pub moment: u64,
    /// The time since the first event.
    pub elapsed_us: Option<u64>,
    /// Its step, and whether that was finished.
    pub step: Option<(u64, bool)>,
    /// Its phase.
    pub phase: Option<&'static str>,
    /// The event that led to it, in words.
    pub event: Option<String>,
    /// What tensors asked for.
    pub requested_bytes: u64,
    /// What the allocator held.
    pub reserved_bytes: u64,
    /// The bytes in each band, for each [`super::Stacking`].
    pub bands: [Vec<u64>; 2],
    /// The bytes that the search keeps.
    pub matched_bytes: u64,
    /// Their largest holders, by line.
    pub holders: Vec<Holder>,
    /// How many more there are.
    pub more: usize,
}

/// The live blocks of one stack.
#[derive(Debug, Clone, Serialize)]
pub struct StackShare {
    /// Requested bytes.
    pub bytes: u64,
    /// How many they are.
    pub blocks: u64,
    /// The kind of the largest.
    pub kind: Kind,
    /// Innermost first, each with whether it is the user's own code.
    pub frames: Vec<(Site, bool)>,
    #[serde(skip)]
    pub(super) stack: StackId,
}

impl Scene<'_> {
    pub(super) fn live(&self, filter: Filter<'_>) -> Vec<Live> {
        let (index, moment) = (self.index, self.kept(filter.moment));
        let born = &index.lives[..index.lives.partition_point(|it| it.from <= moment)];
        let words: Vec<_> =
            filter.search.split_whitespace().take(8).map(str::to_lowercase).collect();
        let (mut of_frames, mut of_stacks) =
            (HashMap::<FrameId, u8>::default(), HashMap::<StackId, u8>::default());
        let mut matches = |stack, kind: Kind| {
            let of_frame = |frame| {
                *of_frames.entry(frame).or_insert_with(|| {
                    let frame = self.trace.stacks.frame(frame);
                    found(&words, &format!("{}:{} {}", frame.file, frame.line, frame.function()))
                })
            };
            let in_stack = of_stacks.entry(stack).or_insert_with(|| {
                self.trace.stacks.walk(stack).map(of_frame).fold(0, |a, b| a | b)
            });
            (*in_stack | found(&words, kind.name())).count_ones() as usize == words.len()
        };
        let live = born.iter().zip(&index.kinds).filter(|it| moment < it.0.until);
        let kept = live.filter(|(life, kind)| words.is_empty() || matches(life.stack, **kind));
        kept.map(|(&life, &kind)| Live { life, kind, phase: None, module: None }).collect()
    }

    /// The totals, and the holders by line.
    pub fn moment(&self, filter: Filter<'_>) -> Moment {
        let (index, moment) = (self.index, self.kept(filter.moment));
        let ((place, count), mut sites) = (self.find(moment), Sites::new(self.trace, false));
        let events = &self.history.stretches[place].events;
        let level = index.levels[place].at(events, count);
        let whole = filter.search.trim().is_empty().then_some(level.usage.requested);
        let mut holders = holders::by_line(&self.live(filter), whole, &mut sites);
        let (matched_bytes, more) =
            (total(holders.iter().map(|it| it.bytes)), holders.len().saturating_sub(MAX_HOLDERS));
        holders::abridge(&mut holders, MAX_HOLDERS);
        let phase = index.phases.get(index.phases.partition_point(|it| it.2 < moment));
        let event = count.checked_sub(1).map(|row| events.get(row)).and_then(|event| {
            let place = sites.site(event.stack).map(|it| format!(" at {}", it.place()));
            let size = memgauge_units::size::format(event.size);
            Some(format!("{size} {}{}", self.verb(event.action)?, place.unwrap_or_default()))
        });
        Moment {
            moment,
            elapsed_us: index.clock.map(|_| self.x_of(Axis::Time, moment) as u64),
            step: index
                .step(moment)
                .map(|it| (it, index.steps.last().is_some_and(|last| it <= last.0))),
            phase: phase.filter(|it| it.1 <= moment).map(|it| it.0.name()),
            event,
            requested_bytes: level.usage.requested,
            reserved_bytes: level.usage.reserved,
            bands: [0, 1].map(|it| level.bands(it).into()),
            matched_bytes,
            holders,
            more,
        }
    }

    fn verb(&self, action: Action) -> Option<&'static str> {
        Some(match action {
            Action::Alloc => "allocated",
            Action::FreeRequested => "dropped",
            Action::FreeCompleted => "freed",
            Action::SegmentAlloc | Action::SegmentMap => "taken from the device",
            Action::SegmentFree | Action::SegmentUnmap => "given back to the device",
            Action::Oom => "refused",
            Action::Snapshot | Action::Annotate => return None,
        })
    }

    /// The largest stacks of holder number `row` of [`Self::moment`].
    pub fn stacks(&self, filter: Filter<'_>, row: usize) -> Vec<StackShare> {
        let (live, mut sites) = (self.live(filter), Sites::new(self.trace, false));
        let Some(holder) = self.moment(filter).holders.into_iter().nth(row) else {
            return Vec::new();
        };
        let mut shares = by_stack(&live);
        shares.retain(|it| match (sites.site(it.stack), &holder.site) {
            (Some(own), Some(site)) => own.file == site.file && own.place() == site.place(),
            (own, _) => own.is_none() && holder.attribution == Attribution::NoStack,
        });
        shares.truncate(MAX_STACKS);
        for share in &mut shares {
            let frames = self.trace.stacks.walk(share.stack).take(MAX_FRAMES);
            share.frames =
                frames.map(|it| (sites.describe(it), sites.owner(it) == Owner::User)).collect();
        }
        shares
    }

    /// The bytes of each stack that are live at `moment`, largest first.
    pub fn live_stacks(&self, moment: u64) -> Vec<(StackId, u64)> {
        by_stack(&self.live(Filter { moment, search: "" }))
            .iter()
            .map(|it| (it.stack, it.bytes))
            .collect()
    }
}

/// Largest first, and without their frames.
pub(super) fn by_stack(live: &[Live]) -> Vec<StackShare> {
    let mut shares = HashMap::<StackId, (StackShare, u64)>::default();
    for &Live { life, kind, .. } in live {
        let new = StackShare { bytes: 0, blocks: 0, kind, frames: Vec::new(), stack: life.stack };
        let (share, largest) = shares.entry(life.stack).or_insert((new, 0));
        (share.bytes, share.blocks) = (share.bytes.saturating_add(life.size), share.blocks + 1);
        if life.size > *largest {
            (share.kind, *largest) = (kind, life.size);
        }
    }
    let mut shares: Vec<_> = shares.into_values().map(|it| it.0).collect();
    shares.sort_unstable_by_key(|it| (Reverse(it.bytes), it.stack));
    shares
}

/// A bit for each word that `text` has. One that ends in a line number is not found in a longer one.
fn found(words: &[String], text: &str) -> u8 {
    let text = text.to_lowercase();
    let has = |word: &str| {
        let is_line = word.rsplit_once(':').is_some_and(|it| it.1.parse::<u32>().is_ok());
        text.match_indices(word).any(|(at, _)| !is_line || text[at + word.len()..].starts_with(' '))
    };
    (0..).zip(words).filter(|it| has(it.1)).fold(0, |bits, it| bits | 1 << it.0)
}
