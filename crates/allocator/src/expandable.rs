//! Expandable segments: address space that is reserved once, and mapped page by page.

use memgauge_trace::Action;

use crate::blocks::{Block, BlockId, NONE, State};
use crate::model::Allocator;
use crate::settings::Reserve;
use crate::{MAX_SIZE, MIB};

/// Stands in for the device's size where that is not known. Only the end of the space depends on it.
const SOME_DEVICE: u64 = 1 << 40;

impl Allocator {
    pub fn page(&self, pool: u32) -> u64 {
        if pool.is_multiple_of(2) { 2 * MIB } else { self.settings.large_segment }
    }

    pub fn reservation(&self, pool: u32) -> u64 {
        let device = self.limits.device.unwrap_or(SOME_DEVICE).clamp(1, MAX_SIZE);
        let wanted = match self.settings.reserve {
            None => u64::MAX,
            Some(Reserve::Bytes(bytes)) => bytes,
            Some(Reserve::OfDevice(share)) => (device as f64 * share) as u64,
        };
        wanted.clamp(1, device + device / 8).next_multiple_of(self.page(pool))
    }

    /// Maps what a block of `size` lacks at the lowest place with room, and gives that, in no list.
    pub fn grow(&mut self, size: u64, pool: u32) -> Option<BlockId> {
        let mut id = self.place_for(size, pool)?;
        if self.blocks[id].state == State::Unmapped {
            self.map(id, size)?;
        }
        while self.blocks[id].size < size {
            let Block { next, size: mapped, .. } = self.blocks[id];
            self.map(next, size - mapped)?;
            id = next;
        }
        self.blocks.unlist(id);
        Some(id)
    }

    fn place_for(&mut self, size: u64, pool: u32) -> Option<BlockId> {
        let blocks = &self.blocks;
        let mut holes = blocks.pools[pool as usize].unmapped.clone();
        holes.sort_unstable_by_key(|&it| blocks[it].address);
        let start = |hole: BlockId| {
            Some(blocks[hole].previous).filter(|&it| blocks.is(it, State::Free)).unwrap_or(hole)
        };
        let has_room = |&start: &BlockId| {
            let run = std::iter::successors(Some(start), |&it| {
                Some(blocks[it].next).filter(|&it| it != NONE)
            });
            let sizes =
                run.take_while(|&it| blocks[it].state != State::Used).map(|it| blocks[it].size);
            sizes
                .scan(0, |sum, size| Some(*sum + size).inspect(|&it| *sum = it))
                .any(|sum| sum >= size)
        };
        let id = holes.into_iter().map(start).find(has_room).or_else(|| {
            let len = Some(self.reservation(pool)).filter(|&it| it >= size)?;
            let address = self.address_for(len);
            let id = self.add_segment(address, len, pool, true);
            self.blocks.list(id, State::Unmapped);
            Some(id)
        })?;
        // A trace shows where a reservation lies only once something is mapped in it.
        let block = &mut self.blocks[id];
        if let (Some(address), State::Unmapped, NONE, NONE) =
            (self.hint, block.state, block.previous, block.next)
        {
            (block.address, block.base) = (address, Some(address));
        }
        Some(id)
    }

    /// Maps the start of an unmapped block, which becomes a free one with its free neighbours.
    fn map(&mut self, id: BlockId, wanted: u64) -> Option<()> {
        let block = self.blocks[id];
        let size = wanted.next_multiple_of(self.page(block.pool)).min(block.size);
        self.has_room(size).then_some(())?;
        self.blocks.unlist(id);
        if size < block.size {
            let rest = self.blocks.split(id, size);
            self.blocks.list(rest, State::Unmapped);
        }
        self.blocks.merge_and_list(id, State::Free);
        self.call(Action::SegmentMap, block.address, size);
        Some(())
    }

    /// Unmaps the whole pages inside a free block, and drops a reservation that is left empty.
    pub fn unmap(&mut self, mut id: BlockId) {
        let Block { address, size, pool, base, .. } = self.blocks[id];
        let (page, offset) = (self.page(pool), address.wrapping_sub(base.unwrap_or(address)));
        let before = (page - offset % page) % page;
        let len = size.saturating_sub(before) / page * page;
        if len == 0 {
            return;
        }
        self.blocks.unlist(id);
        if before > 0 {
            let pages = self.blocks.split(id, before);
            self.blocks.list(std::mem::replace(&mut id, pages), State::Free);
        }
        if before + len < size {
            let after = self.blocks.split(id, len);
            self.blocks.list(after, State::Free);
        }
        self.blocks.merge_and_list(id, State::Unmapped);
        self.call(Action::SegmentUnmap, address.wrapping_add(before), len);
        if (self.blocks[id].previous, self.blocks[id].next) == (NONE, NONE) {
            self.blocks.unlist(id);
            self.blocks.forget(id);
        }
    }
}
