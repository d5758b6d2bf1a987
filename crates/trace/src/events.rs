use std::ops::Range;

use crate::{Details, Interner, StackId, coded_enum};

coded_enum! {
    /// What an allocator did.
    pub enum Action {
        /// A block was handed to a tensor.
        Alloc = 0,
        /// Its tensor died, but a stream may still be using the block.
        FreeRequested = 1,
        /// The block can be used again. On the CPU this is the only event of a free.
        FreeCompleted = 2,
        /// The allocator took a segment from the driver.
        SegmentAlloc = 3,
        /// The allocator returned a segment to the driver.
        SegmentFree = 4,
        /// The allocator mapped pages into an expandable segment.
        SegmentMap = 5,
        /// The allocator unmapped pages of an expandable segment.
        SegmentUnmap = 6,
        /// A snapshot was taken. No memory moves.
        Snapshot = 7,
        /// A request failed. The event's address is the device's free bytes, or 0 if unknown.
        Oom = 8,
        /// The job attached a remark to a block. No memory moves.
        Annotate = 9,
    }
}

impl Action {
    /// Its name in PyTorch's snapshots.
    pub fn name(self) -> &'static str {
        match self {
            Self::Alloc => "alloc",
            Self::FreeRequested => "free_requested",
            Self::FreeCompleted => "free_completed",
            Self::SegmentAlloc => "segment_alloc",
            Self::SegmentFree => "segment_free",
            Self::SegmentMap => "segment_map",
            Self::SegmentUnmap => "segment_unmap",
            Self::Snapshot => "snapshot",
            Self::Oom => "oom",
            Self::Annotate => "annotate",
        }
    }
}

/// The stream and the pool of a block. An allocator reuses memory only within one lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Lane {
    /// The stream's handle.
    pub stream: u64,
    /// The private pool, or `(0, 0)` for the default one.
    pub pool: (u64, u64),
}

/// A handle into [`Lanes`]. The default is stream 0 in the default pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct LaneId(u32);

impl LaneId {
    /// On the CPU, page-locked memory. Its allocator rounds blocks up and caches them in segments.
    pub const PINNED: Self = Self(1);
    /// On the CPU, memory that is shared with other processes, such as data-loader workers.
    pub const SHARED: Self = Self(2);
}

/// The lanes that a trace uses.
#[derive(Debug, Clone)]
pub struct Lanes(Interner<Lane>);

impl Default for Lanes {
    fn default() -> Self {
        let on_host = |id: LaneId| Lane { stream: 0, pool: (u64::MAX, id.0.into()) };
        Self(
            [Lane::default(), on_host(LaneId::PINNED), on_host(LaneId::SHARED)]
                .into_iter()
                .collect(),
        )
    }
}

impl Lanes {
    /// The handle of `lane`.
    #[inline(always)]
    pub fn intern(&mut self, lane: Lane) -> LaneId {
        if lane == Lane::default() { LaneId(0) } else { self.intern_other(lane) }
    }

    fn intern_other(&mut self, lane: Lane) -> LaneId {
        LaneId(self.0.insert_full(lane).0 as u32)
    }

    /// The lane behind a handle that this table gave out.
    #[inline]
    pub fn get(&self, id: LaneId) -> Lane {
        self.0[id.0 as usize]
    }
}

/// One entry of a device's trace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub action: Action,
    /// The start of the block or segment.
    pub address: u64,
    /// Requested bytes for a block, actual bytes for a segment.
    pub size: u64,
    /// The code that caused it.
    pub stack: StackId,
    /// What else is known about an allocation or a failed request.
    pub details: Details,
    /// Its stream and pool.
    pub lane: LaneId,
    /// Microseconds since the Unix epoch, or 0 if the source has no clock.
    pub time_us: u64,
}

impl Event {
    /// An event in the default lane, with no stack and no time.
    #[inline]
    pub fn new(action: Action, address: u64, size: u64) -> Self {
        let (stack, details, lane) = Default::default();
        Self { action, address, size, stack, details, lane, time_us: 0 }
    }
}

/// Events in the order in which they happened, stored by column.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Events {
    actions: Vec<Action>,
    addresses: Vec<u64>,
    sizes: Vec<u64>,
    stacks: Vec<StackId>,
    /// This column ends at the last event that has details, so it is empty for a snapshot.
    details: Vec<Details>,
    lanes: Vec<LaneId>,
    times_us: Vec<u64>,
}

impl Events {
    /// The number of events.
    #[inline]
    pub fn len(&self) -> usize {
        self.actions.len()
    }

    /// Whether there are no events.
    pub fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    /// Adds the next event.
    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        if event.details != Details::default() {
            self.details.resize(self.len(), Details::default());
            self.details.push(event.details);
        }
        self.actions.push(event.action);
        self.addresses.push(event.address);
        self.sizes.push(event.size);
        self.stacks.push(event.stack);
        self.lanes.push(event.lane);
        self.times_us.push(event.time_us);
    }

    /// The event at `index`, which must be below [`Self::len`].
    #[inline(always)]
    pub fn get(&self, index: usize) -> Event {
        self.iter().get(index)
    }

    /// Every event, oldest first.
    #[inline(always)]
    pub fn iter(&self) -> Rows<'_> {
        self.rows(0..self.len())
    }

    /// The events in `rows`.
    #[inline(always)]
    pub fn rows(&self, rows: Range<usize>) -> Rows<'_> {
        let end = rows.end;
        Rows {
            actions: &self.actions[..end],
            addresses: &self.addresses[..end],
            sizes: &self.sizes[..end],
            stacks: &self.stacks[..end],
            details: &self.details,
            lanes: &self.lanes[..end],
            times_us: &self.times_us[..end],
            rows,
        }
    }

    /// Whether the event after `row` completes the free of the same block.
    #[inline]
    pub fn is_completed_at_once(&self, row: usize) -> bool {
        self.actions.get(row + 1) == Some(&Action::FreeCompleted)
            && self.addresses[row + 1] == self.addresses[row]
    }

    /// The rows of the events that take, return, map or unmap a segment.
    pub fn segment_rows(&self) -> impl Iterator<Item = usize> + '_ {
        use Action::*;
        let moves = |action: &Action| {
            matches!(action, SegmentAlloc | SegmentFree | SegmentMap | SegmentUnmap)
        };
        // They are rare, and a whole chunk without one is skipped by vector code.
        const CHUNK_LEN: usize = 64;
        let chunks = self.actions.chunks(CHUNK_LEN).zip((0..).step_by(CHUNK_LEN));
        let chunks =
            chunks.filter(move |(chunk, _)| chunk.iter().fold(false, |any, it| any | moves(it)));
        let rows = chunks.flat_map(|(chunk, first)| chunk.iter().zip(first..));
        rows.filter_map(move |(action, row)| moves(action).then_some(row))
    }

    /// The column of actions.
    pub fn actions(&self) -> &[Action] {
        &self.actions
    }

    /// The column of times.
    pub fn times_us(&self) -> &[u64] {
        &self.times_us
    }
}

impl FromIterator<Event> for Events {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        let mut columns = Self::default();
        events.into_iter().for_each(|event| columns.push(event));
        columns
    }
}

/// An iterator over events. Its columns have one length and its methods are always inlined, so that a
/// loop checks no bounds and reads only the columns that it uses.
#[derive(Clone)]
pub struct Rows<'a> {
    rows: Range<usize>,
    actions: &'a [Action],
    addresses: &'a [u64],
    sizes: &'a [u64],
    stacks: &'a [StackId],
    details: &'a [Details],
    lanes: &'a [LaneId],
    times_us: &'a [u64],
}

impl Rows<'_> {
    #[inline(always)]
    fn get(&self, row: usize) -> Event {
        Event {
            action: self.actions[row],
            address: self.addresses[row],
            size: self.sizes[row],
            stack: self.stacks[row],
            details: self.details.get(row).copied().unwrap_or_default(),
            lane: self.lanes[row],
            time_us: self.times_us[row],
        }
    }
}

impl Iterator for Rows<'_> {
    type Item = Event;

    #[inline(always)]
    fn next(&mut self) -> Option<Event> {
        let row = self.rows.next()?;
        Some(self.get(row))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.rows.size_hint()
    }
}

impl DoubleEndedIterator for Rows<'_> {
    #[inline(always)]
    fn next_back(&mut self) -> Option<Event> {
        let row = self.rows.next_back()?;
        Some(self.get(row))
    }
}

impl ExactSizeIterator for Rows<'_> {}
