//! Segments as chains of blocks, and the pools that list the free ones.

pub type BlockId = u32;

pub const NONE: BlockId = BlockId::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// A tensor has it, or its free is waiting for a stream.
    Used,
    Free,
    /// Address space of an expandable segment, with no memory behind it.
    Unmapped,
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    pub previous: BlockId,
    pub next: BlockId,
    /// Twice its lane, plus one for large blocks.
    pub pool: u32,
    /// Orders free blocks of one size before their addresses do.
    pub rank: u32,
    /// Where pages are counted from, in an expandable segment.
    pub base: Option<u64>,
    /// The count of lookups when it became free.
    pub freed_at: u64,
    pub state: State,
}

impl Block {
    pub fn is_whole_segment(&self) -> bool {
        self.base.is_none() && self.previous == NONE && self.next == NONE
    }

    #[inline]
    fn key(&self, id: BlockId) -> Key {
        Key { size: self.size, rank: self.rank, address: self.address, id }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub size: u64,
    rank: u32,
    address: u64,
    pub id: BlockId,
}

/// The small or the large blocks of one stream in one memory pool.
#[derive(Debug, Clone, Default)]
pub struct Pool {
    /// In the order of best fit. There are seldom more than a few hundred, so a tree would be slower.
    pub free: Vec<Key>,
    pub unmapped: Vec<BlockId>,
}

#[derive(Debug, Clone, Default)]
pub struct Blocks {
    all: Vec<Block>,
    spare: Vec<BlockId>,
    pub pools: Vec<Pool>,
    /// In the default pool's large blocks, by which free ones age.
    pub lookups: u64,
    /// The most that one pool has listed.
    pub longest: usize,
}

impl std::ops::Index<BlockId> for Blocks {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.all[id as usize]
    }
}

impl std::ops::IndexMut<BlockId> for Blocks {
    #[inline]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.all[id as usize]
    }
}

impl Blocks {
    pub fn new(lanes: usize) -> Self {
        Self { pools: vec![Pool::default(); 2 * lanes], ..Self::default() }
    }

    /// A block that is in no pool's list yet.
    #[inline]
    pub fn add(&mut self, block: Block) -> BlockId {
        let Some(id) = self.spare.pop() else {
            self.all.push(block);
            return (self.all.len() - 1) as BlockId;
        };
        self[id] = block;
        id
    }

    #[inline]
    pub fn forget(&mut self, id: BlockId) {
        self.spare.push(id);
    }

    #[inline]
    pub fn is(&self, id: BlockId, state: State) -> bool {
        id != NONE && self[id].state == state
    }

    /// Gives a block that is in no list a state, and lists it accordingly.
    #[inline]
    pub fn list(&mut self, id: BlockId, state: State) {
        let block = &mut self.all[id as usize];
        (block.state, block.freed_at) = (state, self.lookups);
        let (pool, key) = (&mut self.pools[block.pool as usize], block.key(id));
        match state {
            State::Free => pool.free.insert(pool.free.partition_point(|it| *it < key), key),
            State::Unmapped => pool.unmapped.push(id),
            State::Used => {}
        }
        self.longest = self.longest.max(pool.free.len() + pool.unmapped.len());
    }

    /// Takes a block out of its list. It then counts as used.
    #[inline]
    pub fn unlist(&mut self, id: BlockId) {
        let block = &mut self.all[id as usize];
        let (pool, key) = (&mut self.pools[block.pool as usize], block.key(id));
        match std::mem::replace(&mut block.state, State::Used) {
            State::Free => _ = pool.free.remove(pool.free.partition_point(|it| *it < key)),
            State::Unmapped => pool.unmapped.retain(|&it| it != id),
            State::Used => {}
        }
    }

    /// Cuts a block that is in no list after `size` bytes, and gives the rest, in no list either.
    #[inline]
    pub fn split(&mut self, id: BlockId, size: u64) -> BlockId {
        let block = self[id];
        let rest = Block {
            address: block.address.wrapping_add(size),
            size: block.size - size,
            previous: id,
            ..block
        };
        let rest = self.add(rest);
        if block.next != NONE {
            self[block.next].previous = rest;
        }
        (self[id].size, self[id].next) = (size, rest);
        rest
    }

    /// Lists a block under `state`, joined with its neighbours that have it.
    #[inline]
    pub fn merge_and_list(&mut self, id: BlockId, state: State) {
        let Block { previous, next, .. } = self[id];
        if self.is(previous, state) {
            self.unlist(previous);
            let Block { address, size, previous: before, .. } = self[previous];
            (self[id].address, self[id].previous) = (address, before);
            self[id].size += size;
            if before != NONE {
                self[before].next = id;
            }
            self.forget(previous);
        }
        if self.is(next, state) {
            self.unlist(next);
            let Block { size, next: after, .. } = self[next];
            self[id].next = after;
            self[id].size += size;
            if after != NONE {
                self[after].previous = id;
            }
            self.forget(next);
        }
        self.list(id, state);
    }
}
