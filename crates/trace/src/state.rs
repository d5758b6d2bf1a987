use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{Action, Details, Device, Event, LaneId, StackId};

/// Bytes in use at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// What tensors asked for, from `alloc` to `free_completed`.
    pub requested: u64,
    /// Segments held or mapped, plus the blocks that no allocator caches.
    pub reserved: u64,
}

impl Usage {
    /// Applies one event on `device`. Sizes from a file can be anything, so the arithmetic
    /// saturates.
    #[inline]
    pub fn apply(&mut self, device: Device, event: Event) {
        let Event { action, size, lane, .. } = event;
        let is_uncached = !device.has_caching_allocator() && lane != LaneId::PINNED;
        // A processor cannot predict the order of actions, so this code does not branch on them.
        let size_if = |wanted: bool| size * u64::from(wanted);
        let moved =
            |bytes: u64, up, down| bytes.saturating_add(size_if(up)).saturating_sub(size_if(down));
        let (allocates, frees) = (action == Action::Alloc, action == Action::FreeCompleted);
        self.requested = moved(self.requested, allocates, frees);
        self.reserved = moved(
            self.reserved,
            matches!(action, Action::SegmentAlloc | Action::SegmentMap) | is_uncached & allocates,
            matches!(action, Action::SegmentFree | Action::SegmentUnmap) | is_uncached & frees,
        );
    }

    /// Goes back to before `event`.
    pub fn undo(&mut self, device: Device, event: Event) {
        let action = match event.action {
            Action::Alloc => Action::FreeCompleted,
            Action::FreeCompleted => Action::Alloc,
            Action::SegmentAlloc | Action::SegmentMap => Action::SegmentFree,
            Action::SegmentFree | Action::SegmentUnmap => Action::SegmentAlloc,
            other => other,
        };
        self.apply(device, Event { action, ..event });
    }

    /// The larger of each figure.
    #[inline]
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            requested: self.requested.max(other.requested),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

/// A live allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    /// Requested bytes.
    pub size: u64,
    /// The code that allocated it.
    pub stack: StackId,
    /// What else is known about its allocation.
    pub details: Details,
    /// Its stream and pool.
    pub lane: LaneId,
    /// Whether it was allocated before the history begins.
    pub inherited: bool,
    /// Whether its tensor is gone and the free waits for a stream.
    pub pending_free: bool,
}

impl Block {
    /// The block that `event` is about, as a fresh allocation.
    #[inline]
    pub fn of(event: Event) -> Self {
        let Event { size, stack, details, lane, .. } = event;
        Self { size, stack, details, lane, inherited: false, pending_free: false }
    }
}

/// A range of device memory that the allocator holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    /// Its length in bytes.
    pub size: u64,
    /// Its stream and pool.
    pub lane: LaneId,
    /// Whether it is a mapped run of an expandable segment.
    pub expandable: bool,
}

/// Segments by address. Touching runs of an expandable segment are one, as in PyTorch's snapshots.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Segments(BTreeMap<u64, Segment>);

impl Segments {
    /// Adds a segment or a mapped range.
    pub fn insert(&mut self, mut address: u64, mut segment: Segment) {
        let lane = segment.lane;
        let joins = |other: &Segment| other.expandable && other.lane == lane;
        if segment.expandable {
            let end = address.saturating_add(segment.size);
            if let Some(after) = self.0.get(&end).copied().filter(joins) {
                self.0.remove(&end);
                segment.size = segment.size.saturating_add(after.size);
            }
            if let Some((&start, before)) = self.0.range(..address).next_back()
                && joins(before)
                && start.saturating_add(before.size) == address
            {
                segment.size = segment.size.saturating_add(before.size);
                address = start;
            }
        }
        self.0.insert(address, segment);
    }

    /// Takes a range out, splitting any segment that it cuts.
    pub fn remove(&mut self, address: u64, size: u64) {
        let end = address.saturating_add(size);
        while let Some((&start, &segment)) = self.0.range(..end).next_back() {
            let segment_end = start.saturating_add(segment.size);
            if segment_end <= address {
                break;
            }
            self.0.remove(&start);
            if segment_end > end {
                self.0.insert(end, Segment { size: segment_end - end, ..segment });
            }
            if start < address {
                self.0.insert(start, Segment { size: address - start, ..segment });
            }
        }
    }

    /// Each segment with its address, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Segment)> + '_ {
        self.0.iter().map(|(&address, &segment)| (address, segment))
    }
}

/// What is live on a device at one moment.
///
/// A capture under a tight cap may list only the largest blocks, so `usage` can exceed their sum.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct State {
    /// The totals.
    pub usage: Usage,
    /// Live blocks by address.
    pub blocks: HashMap<u64, Block>,
    /// Segments held.
    pub segments: Segments,
}

impl State {
    /// Applies one event on `device`.
    #[inline]
    pub fn apply(&mut self, device: Device, event: Event) {
        let Event { action, address, size, lane, .. } = event;
        self.usage.apply(device, event);
        match action {
            Action::Alloc => _ = self.blocks.insert(address, Block::of(event)),
            Action::FreeRequested => {
                if let Some(block) = self.blocks.get_mut(&address) {
                    block.pending_free = true;
                }
            }
            Action::FreeCompleted => _ = self.blocks.remove(&address),
            Action::SegmentAlloc | Action::SegmentMap => {
                let expandable = action == Action::SegmentMap;
                self.segments.insert(address, Segment { size, lane, expandable });
            }
            Action::SegmentFree | Action::SegmentUnmap => self.segments.remove(address, size),
            Action::Snapshot | Action::Annotate | Action::Oom => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn mapped_runs_equal_a_page_table(
            changes in prop::collection::vec((0..32u64, 1..8u64, any::<bool>()), 0..40)
        ) {
            let mut segments = Segments::default();
            let mut mapped = [false; 41];
            for (address, size, map) in changes {
                segments.remove(address, size);
                if map {
                    let run = Segment { size, lane: LaneId::default(), expandable: true };
                    segments.insert(address, run);
                }
                mapped[address as usize..(address + size) as usize].fill(map);
            }
            let mut next = 0;
            let runs = mapped.chunk_by(|a, b| a == b).filter_map(|run| {
                next += run.len() as u64;
                run[0].then_some((next - run.len() as u64, run.len() as u64))
            });
            prop_assert_eq!(
                segments.iter().map(|(address, run)| (address, run.size)).collect::<Vec<_>>(),
                runs.collect::<Vec<_>>()
            );
        }
    }
}
