//! Each block's life, from one pass over a device's events.
//!
//! A moment is a count of the device's events: moment 0 is before the first.

use foldhash::HashMap;
use memgauge_trace::{Action, Block, DeviceTrace, StackId, Stretch};

/// The moment of what has not happened.
pub const NEVER: u64 = u64::MAX;

#[derive(Debug, Clone, Copy)]
pub struct Life {
    pub address: u64,
    pub size: u64,
    pub stack: StackId,
    /// The first moment at which it is known to be live, and the first at which it is not.
    pub from: u64,
    pub until: u64,
    /// The ordinal of the event of its tensor's death, and that event's stack.
    pub released: u64,
    pub released_by: StackId,
    /// Whether it is from before the history.
    pub inherited: bool,
}

impl Life {
    pub fn is_live(&self, moment: u64) -> bool {
        self.from <= moment && moment < self.until
    }

    fn new(address: u64, block: Block, from: u64) -> Self {
        let Block { size, stack, inherited, .. } = block;
        let released_by = StackId::EMPTY;
        Self { address, size, stack, from, until: NEVER, released: NEVER, released_by, inherited }
    }
}

/// In the order of their beginning.
pub fn of(history: &DeviceTrace) -> Vec<Life> {
    let actions = history.stretches.iter().flat_map(|it| it.events.actions());
    let mut lives = Vec::with_capacity(actions.filter(|&&it| it == Action::Alloc).count());
    let (mut live, mut end) = (HashMap::default(), 0u64);
    for stretch in &history.stretches {
        carry_over(&mut lives, &mut live, stretch, end);
        for (row, event) in stretch.events.iter().enumerate() {
            let ordinal = stretch.first_ordinal.saturating_add(row as u64);
            let (after, address) = (ordinal.saturating_add(1), event.address);
            let index = match event.action {
                Action::Alloc => {
                    lives.push(Life::new(address, Block::of(event), after));
                    live.insert(address, lives.len() - 1)
                }
                Action::FreeRequested => live.get(&address).copied(),
                Action::FreeCompleted => live.remove(&address),
                _ => None,
            };
            let Some(life) = index.map(|index| &mut lives[index]) else { continue };
            if life.released == NEVER {
                (life.released, life.released_by) = (ordinal, event.stack);
            }
            if event.action != Action::FreeRequested {
                life.until = after;
            }
        }
        end = stretch.end_ordinal();
    }
    lives
}

/// Across a gap, a block that looks the same on both sides is taken to be the same.
fn carry_over(lives: &mut Vec<Life>, live: &mut HashMap<u64, usize>, next: &Stretch, end: u64) {
    live.retain(|address, &mut index| {
        let life = &mut lives[index];
        let block = next.start.blocks.get(address);
        let stays = block.is_some_and(|it| (it.size, it.stack) == (life.size, life.stack));
        life.until = if stays { NEVER } else { end.saturating_add(1) };
        stays
    });
    let mut new: Vec<_> = next.start.blocks.iter().filter(|it| !live.contains_key(it.0)).collect();
    new.sort_unstable_by_key(|it| it.0);
    for (&address, &block) in new {
        live.insert(address, lives.len());
        lives.push(Life::new(address, block, next.first_ordinal));
    }
}
