//! When each block was allocated and freed, from one pass over a device's events.

use foldhash::HashMap;
use memgauge_trace::{Action, Block, Details, DeviceTrace, LaneId, StackId, Stretch};

/// The moment of something that has not happened by the end of the history.
pub const NEVER: u64 = u64::MAX;

/// What tells a block from all others of its device: its address and its first moment.
pub type BlockKey = (u64, u64);

/// One block, from its allocation to its free.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    pub address: u64,
    pub size: u64,
    pub stack: StackId,
    pub details: Details,
    pub lane: LaneId,
    /// The first moment at which the block is known to be live.
    pub from: u64,
    /// The first moment at which it is no longer live.
    pub until: u64,
    /// The ordinal of the event at which its tensor died. The free may then wait for a stream.
    pub released: u64,
    /// The stack of that event.
    pub released_by: StackId,
    /// Whether the block was allocated before the history begins.
    pub inherited: bool,
}

impl Lifetime {
    pub fn is_live(&self, moment: u64) -> bool {
        self.from <= moment && moment < self.until
    }

    pub fn key(&self) -> BlockKey {
        (self.address, self.from)
    }

    /// Whether the block is from before the recording, and has no stack.
    pub fn has_unknown_origin(&self) -> bool {
        self.inherited && self.stack == StackId::EMPTY
    }

    pub fn new(address: u64, block: Block, from: u64) -> Self {
        let Block { size, stack, details, lane, inherited, .. } = block;
        let released_by = StackId::EMPTY;
        Self {
            address,
            size,
            stack,
            details,
            lane,
            from,
            until: NEVER,
            released: NEVER,
            released_by,
            inherited,
        }
    }
}

/// The lifetimes of all of a device's blocks, in the order of their allocation.
pub fn of(history: &DeviceTrace) -> Vec<Lifetime> {
    let actions = history.stretches.iter().flat_map(|stretch| stretch.events.actions());
    let allocations = actions.filter(|&&action| action == Action::Alloc).count();
    let mut lifetimes = Vec::with_capacity(allocations);
    let (mut rows_by_address, mut previous_end) = (HashMap::default(), 0u64);
    for stretch in &history.stretches {
        carry_over(&mut lifetimes, &mut rows_by_address, stretch, previous_end);
        let mut events = stretch.events.iter();
        while let Some(event) = events.next() {
            let offset = stretch.events.len() - events.len() - 1;
            let ordinal = stretch.first_ordinal.saturating_add(offset as u64);
            let (mut after, address) = (ordinal.saturating_add(1), event.address);
            let (ended_row, is_freed) = match event.action {
                Action::Alloc => {
                    lifetimes.push(Lifetime::new(address, Block::of(event), after));
                    (rows_by_address.insert(address, lifetimes.len() - 1), true)
                }
                // Most frees wait for no stream, so their two events need only one search.
                Action::FreeRequested if stretch.events.is_completed_at_once(offset) => {
                    events.next();
                    after = after.saturating_add(1);
                    (rows_by_address.remove(&address), true)
                }
                Action::FreeRequested => (rows_by_address.get(&address).copied(), false),
                Action::FreeCompleted => (rows_by_address.remove(&address), true),
                _ => continue,
            };
            let Some(block) = ended_row.map(|row| &mut lifetimes[row]) else { continue };
            if block.released == NEVER {
                (block.released, block.released_by) = (ordinal, event.stack);
            }
            if is_freed {
                block.until = after;
            }
        }
        previous_end = stretch.end_ordinal();
    }
    lifetimes
}

/// Bridges a gap in the history. A block with the same address, size and stack on both sides of the
/// gap is taken to be the same block.
fn carry_over(
    lifetimes: &mut Vec<Lifetime>,
    rows_by_address: &mut HashMap<u64, usize>,
    next: &Stretch,
    previous_end: u64,
) {
    rows_by_address.retain(|address, &mut row| {
        let before = &mut lifetimes[row];
        let after = next.start.blocks.get(address);
        let stays = after.is_some_and(|it| (it.size, it.stack) == (before.size, before.stack));
        before.until = if stays { NEVER } else { previous_end.saturating_add(1) };
        stays
    });
    let blocks = next.start.blocks.iter();
    let mut new: Vec<_> = blocks.filter(|(at, _)| !rows_by_address.contains_key(at)).collect();
    new.sort_unstable_by_key(|&(address, _)| address);
    for (&address, &block) in new {
        rows_by_address.insert(address, lifetimes.len());
        lifetimes.push(Lifetime::new(address, block, next.first_ordinal));
    }
}

/// Pairs each item with the block that was live at its address at its moment. `place` gives those two.
pub fn match_blocks<'a, T>(
    items: &'a [T],
    lifetimes: &[Lifetime],
    place: impl Fn(&T) -> (u64, u64),
) -> Vec<(&'a T, Lifetime)> {
    let mut by_address: HashMap<_, Vec<&Lifetime>> =
        items.iter().map(|item| (place(item).0, Vec::new())).collect();
    for block in lifetimes.iter().take_while(|_| !items.is_empty()) {
        if let Some(blocks) = by_address.get_mut(&block.address) {
            blocks.push(block);
        }
    }
    let with_block = |item: &'a T| {
        let (address, moment) = place(item);
        let blocks = &by_address[&address];
        let latest = blocks[..blocks.partition_point(|block| block.from <= moment)].last()?;
        latest.is_live(moment).then_some((item, **latest))
    };
    items.iter().filter_map(with_block).collect()
}
