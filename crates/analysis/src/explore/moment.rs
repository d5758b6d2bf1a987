//! What is live at a moment.

use std::cmp::Reverse;

use foldhash::HashMap;
use memgauge_trace::StackId;
use serde::Serialize;

use super::{Axis, Scene, Stack};
use crate::index::holders::{self, Attribution, Holder};
use crate::index::kinds::Kind;
use crate::index::live_blocks::LiveBlock;
use crate::index::site::Sites;
use crate::index::total;
use crate::messages;

const MAX_HOLDERS: usize = 200;
const MAX_STACKS: usize = 25;
pub(super) const MAX_FRAMES: usize = 512;

/// A moment, and what to look for in it.
#[derive(Debug, Clone, Copy)]
pub struct Filter<'a> {
    /// If the events of this moment were dropped, the nearest earlier one is taken.
    pub moment: u64,
    /// Selects the blocks that have every word in a frame or in their kind. A word like
    /// `train.py:3` selects that line.
    pub search: &'a str,
}

/// The memory at one moment.
#[derive(Debug, Clone, Serialize)]
pub struct Moment {
    /// The moment.
    pub moment: u64,
    /// The time since the first event.
    pub elapsed_us: Option<u64>,
    /// The step, and whether the job finished it.
    pub step: Option<(u64, bool)>,
    /// The phase.
    pub phase: Option<&'static str>,
    /// The event that led to this moment, in words.
    pub event: Option<String>,
    /// What tensors asked for.
    pub requested_bytes: u64,
    /// What the allocator held.
    pub reserved_bytes: u64,
    /// The bytes in each band, for each [`super::Stacking`].
    pub bands: [Vec<u64>; 2],
    /// The bytes that the search selects.
    pub matched_bytes: u64,
    /// Their largest holders, by line.
    pub holders: Vec<Holder>,
    /// How many more holders there are.
    pub more: usize,
}

/// The live blocks of one stack.
#[derive(Debug, Clone, Serialize)]
pub struct StackShare {
    /// Requested bytes.
    pub bytes: u64,
    /// The number of blocks.
    pub blocks: u64,
    /// The kind of the largest block.
    pub kind: Kind,
    /// The frames.
    pub frames: Stack,
    #[serde(skip)]
    pub(super) stack: StackId,
}

impl Scene<'_> {
    pub(super) fn live(&self, filter: Filter<'_>) -> Vec<LiveBlock> {
        let (index, moment) = (self.index, self.kept(filter.moment));
        let born = &index.lifetimes[..index.lifetimes.partition_point(|it| it.from <= moment)];
        let mut is_match = self.matcher(filter.search);
        let live = (0..born.len()).filter(|&row| moment < born[row].until && is_match(row));
        live.map(|row| index.block(row)).collect()
    }

    /// The totals, and the holders by line.
    pub fn moment(&self, filter: Filter<'_>) -> Moment {
        let (index, moment) = (self.index, self.kept(filter.moment));
        let ((place, count), sites) = (self.find(moment), Sites::new(self.trace, false));
        let events = &self.history.stretches[place].events;
        let level = index.levels[place].at(events, count);
        let whole = filter.search.trim().is_empty().then_some(level.usage.requested);
        let mut holders = holders::by_line(&self.live(filter), whole, &sites);
        let (matched_bytes, more) =
            (total(holders.iter().map(|it| it.bytes)), holders.len().saturating_sub(MAX_HOLDERS));
        holders::abridge(&mut holders, MAX_HOLDERS);
        let phase = index.phases.get(index.phases.partition_point(|span| span.last < moment));
        let event = count.checked_sub(1).map(|row| events.get(row));
        let event = event.and_then(|event| messages::viewer::event(event, sites.site(event.stack)));
        Moment {
            moment,
            elapsed_us: index.clock.map(|_| self.x_of(Axis::Time, moment) as u64),
            step: index
                .step(moment)
                .map(|it| (it, index.steps.last().is_some_and(|last| it <= last.number))),
            phase: phase.filter(|span| span.first <= moment).map(|span| span.phase.name()),
            event,
            requested_bytes: level.usage.requested,
            reserved_bytes: level.usage.reserved,
            bands: [0, 1].map(|it| level.bands(it).into()),
            matched_bytes,
            holders,
            more,
        }
    }

    /// The largest stacks of holder number `row` of [`Self::moment`].
    pub fn stacks(&self, filter: Filter<'_>, row: usize) -> Vec<StackShare> {
        let (live, sites) = (self.live(filter), Sites::new(self.trace, true));
        let Some(holder) = self.moment(filter).holders.into_iter().nth(row) else {
            return Vec::new();
        };
        let mut shares = by_stack(&live);
        shares.retain(|it| match (sites.site(it.stack), &holder.site) {
            (Some(own), Some(site)) => own.file == site.file && own.place() == site.place(),
            (own, _) => own.is_none() && holder.attribution == Attribution::NoStack,
        });
        shares.truncate(MAX_STACKS);
        shares.iter_mut().for_each(|share| share.frames = Stack::of(share.stack, &sites));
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

/// Adds up the blocks by stack, largest first. The frames are left empty.
pub(super) fn by_stack(live: &[LiveBlock]) -> Vec<StackShare> {
    let mut shares = HashMap::<StackId, (StackShare, u64)>::default();
    for &LiveBlock { lifetime, kind, .. } in live {
        let new = StackShare {
            bytes: 0,
            blocks: 0,
            kind,
            frames: Stack::default(),
            stack: lifetime.stack,
        };
        let (share, largest) = shares.entry(lifetime.stack).or_insert((new, 0));
        (share.bytes, share.blocks) = (share.bytes.saturating_add(lifetime.size), share.blocks + 1);
        if lifetime.size > *largest {
            (share.kind, *largest) = (kind, lifetime.size);
        }
    }
    let mut shares: Vec<_> = shares.into_values().map(|(share, _)| share).collect();
    shares.sort_unstable_by_key(|it| (Reverse(it.bytes), it.stack));
    shares
}
