//! How a request is served: from the cache, from the device, or after giving some of the cache back.

use memgauge_trace::Action;

use crate::blocks::{Block, BlockId, Blocks, NONE, State};
use crate::{MIB, Settings};

/// What decides between free blocks of one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The older segment, as in later releases of PyTorch.
    Creation,
    /// The lower address, as in earlier ones and on Ascend.
    Address,
}

/// What differs between releases and backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rules {
    /// The tie-break.
    pub order: Order,
    /// Bytes added to each request: 32 on most Ascend devices.
    pub padding: u64,
    /// Whether large blocks of expandable segments are aligned, as on Ascend.
    pub aligns: bool,
    /// Whether the driver gives each new segment a lower address than the last.
    pub descends: bool,
}

/// How much memory there is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    /// What the driver would hand out in all. `None` for no end.
    pub room: Option<u64>,
    /// The device's size, which fractions are of.
    pub device: Option<u64>,
    /// What the job allowed its allocator by a call, and not by its settings.
    pub cap: Option<u64>,
}

/// A call of the driver: its kind, its address and its size.
pub type Call = (Action, u64, u64);

#[derive(Debug, Clone)]
pub struct Allocator {
    pub blocks: Blocks,
    pub settings: Settings,
    pub rules: Rules,
    pub limits: Limits,
    /// For each lane: whether it is in the default pool, and whether a flush may release it.
    pub lanes: Vec<(bool, bool)>,
    /// Blocks whose tensors are gone, and that wait for a stream.
    pub pending: Vec<BlockId>,
    /// Whether it has freed a segment, for which the driver waits for all streams.
    pub has_waited: bool,
    pub reserved: u64,
    pub peak_reserved: u64,
    pub retries: u64,
    pub driver_calls: u64,
    /// The calls so far, while someone wants them.
    pub log: Option<Vec<Call>>,
    /// The address that the driver gave next in the recorded run.
    pub hint: Option<u64>,
    /// Where the next made-up address range starts or ends, and the count of segments so far.
    pub frontier: u64,
    segments: u32,
}

impl Allocator {
    pub fn new(
        settings: &Settings,
        rules: Rules,
        mut limits: Limits,
        lanes: Vec<(bool, bool)>,
    ) -> Self {
        if let Some(device) = limits.device.filter(|_| settings.fraction < 1.0) {
            limits.cap = Some((settings.fraction * device as f64).round() as u64);
        }
        Self {
            blocks: Blocks::new(lanes.len()),
            settings: settings.clone(),
            rules,
            limits,
            lanes,
            pending: Vec::new(),
            has_waited: false,
            reserved: 0,
            peak_reserved: 0,
            retries: 0,
            driver_calls: 0,
            log: None,
            hint: None,
            frontier: if rules.descends { 1 << 46 } else { 1 << 48 },
            segments: 0,
        }
    }

    /// `may_flush` is false while a graph is being captured.
    #[inline]
    pub fn allocate(&mut self, request: u64, lane: u32, may_flush: bool) -> Option<BlockId> {
        let size = self.settings.round(request.saturating_add(self.rules.padding));
        let pool = 2 * lane + u32::from(size > MIB);
        let mut id = self.look_up(size, pool).or_else(|| self.miss(size, pool, may_flush))?;

        let alignment = self.settings.alignment;
        if self.rules.aligns && self.settings.expandable && size >= 2 * MIB && alignment > 0 {
            let offset = self.blocks[id].address.wrapping_neg() % alignment;
            if offset > 0 && offset + size <= self.blocks[id].size {
                let aligned = self.blocks.split(id, offset);
                self.blocks.list(std::mem::replace(&mut id, aligned), State::Free);
            }
        }
        let rest = self.blocks[id].size - size;
        let splits = match size <= MIB || self.settings.expandable {
            true => rest >= 512,
            false => size < self.settings.max_split && rest > MIB,
        };
        if splits {
            let rest = self.blocks.split(id, size);
            self.blocks.list(rest, State::Free);
        }
        Some(id)
    }

    #[inline]
    pub fn free(&mut self, id: BlockId) {
        self.blocks.merge_and_list(id, State::Free);
    }

    /// The best fit, if the settings let it serve. No other is tried.
    #[inline]
    fn look_up(&mut self, size: u64, pool: u32) -> Option<BlockId> {
        self.blocks.lookups += u64::from(size > MIB && self.lanes[pool as usize / 2].0);
        let (blocks, settings) = (&self.blocks, &self.settings);
        let free = &blocks.pools[pool as usize].free;
        let mut place = free.partition_point(|it| it.size < size);
        let is_expandable =
            |place: usize| free.get(place).is_some_and(|it| blocks[it.id].base.is_some());
        // A block that could grow counts as large as it could become.
        let reach = |place: usize| {
            let Block { size, next, .. } = blocks[free[place].id];
            size + if blocks.is(next, State::Unmapped) { blocks[next].size } else { 0 }
        };
        while is_expandable(place)
            && (!settings.expandable || place + 1 < free.len() && reach(place + 1) < reach(place))
        {
            place += 1;
        }
        let found = *free.get(place)?;
        let limit = if size < settings.max_split {
            settings.max_split
        } else {
            size + settings.max_rounding
        };
        (found.size < limit).then(|| {
            self.blocks.pools[pool as usize].free.remove(place);
            self.blocks[found.id].state = State::Used;
            found.id
        })
    }

    #[cold]
    fn miss(&mut self, size: u64, pool: u32, may_flush: bool) -> Option<BlockId> {
        self.collect_garbage();
        let mut found = self.obtain(size, pool);
        if found.is_none() && self.release_oversize(size, pool) {
            found = self.obtain(size, pool);
        }
        if found.is_none() && may_flush {
            self.flush();
            self.retries += 1;
            found = self.obtain(size, pool);
        }
        found
    }

    fn obtain(&mut self, size: u64, pool: u32) -> Option<BlockId> {
        let segment = self.settings.segment(size);
        if self.limits.cap.is_some_and(|cap| self.reserved.saturating_add(segment) > cap) {
            return None;
        }
        if self.settings.expandable {
            return self.grow(size, pool);
        }
        self.has_room(segment).then(|| {
            let address = self.address_for(segment);
            self.call(Action::SegmentAlloc, address, segment);
            self.add_segment(address, segment, pool, false)
        })
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        self.reserved.saturating_add(bytes) <= self.limits.room.unwrap_or(1 << 62)
    }

    pub fn address_for(&mut self, len: u64) -> u64 {
        let before = self.frontier;
        let len = len.next_multiple_of(2 * MIB);
        self.frontier =
            if self.rules.descends { before.wrapping_sub(len) } else { before.wrapping_add(len) };
        self.hint.unwrap_or(if self.rules.descends { self.frontier } else { before })
    }

    /// A new segment as one block, in no list.
    pub fn add_segment(&mut self, address: u64, size: u64, pool: u32, expandable: bool) -> BlockId {
        self.segments = self.segments.wrapping_add(1);
        let rank = if self.rules.order == Order::Creation { self.segments } else { 0 };
        let (previous, next, base) = (NONE, NONE, expandable.then_some(address));
        self.blocks.add(Block {
            address,
            size,
            previous,
            next,
            pool,
            rank,
            base,
            freed_at: 0,
            state: State::Used,
        })
    }

    pub fn call(&mut self, action: Action, address: u64, size: u64) {
        match action {
            Action::SegmentAlloc | Action::SegmentMap => self.reserved += size,
            _ => self.reserved = self.reserved.saturating_sub(size),
        }
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.driver_calls += 1;
        self.log.iter_mut().for_each(|log| log.push((action, address, size)));
    }
}
