//! The shape of a block, also where the recorder saw no tensor being created.

use std::borrow::Cow;

use foldhash::HashMap;
use memgauge_trace::{ContextId, LaneId, Shape, ShapeId, Trace};

use super::device::DeviceIndex;
use super::kinds::Kind;
use super::lifetimes::Lifetime;

/// An operator allocates fewer blocks than this while it holds a scratch buffer.
const MAX_BLOCKS_OF_AN_OPERATOR: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockShape {
    Tensor(ShapeId),
    /// A kernel's scratch buffer of this many bytes, such as a workspace for cuBLAS.
    Scratch(u64),
}

impl BlockShape {
    pub fn tensor(self) -> Option<ShapeId> {
        match self {
            Self::Tensor(id) => Some(id),
            Self::Scratch(_) => None,
        }
    }

    pub fn get(self, trace: &Trace) -> Option<Cow<'_, Shape>> {
        match self {
            Self::Tensor(id) => trace.contexts.shape(id).map(Cow::Borrowed),
            Self::Scratch(bytes) => {
                Some(Cow::Owned(Shape { dtype: "uint8".into(), sizes: [bytes].into() }))
            }
        }
    }
}

impl DeviceIndex<'_> {
    pub fn shape_of(&self, block: &Lifetime) -> Option<BlockShape> {
        let known =
            |shape: ShapeId| (shape != ShapeId::default()).then_some(BlockShape::Tensor(shape));
        let gathered = || self.gathered_shapes.get_or_init(|| self.find_gathered_shapes());
        known(block.details.shape)
            .or_else(|| known(self.notes.tensors.get(&block.key())?.1))
            .or_else(|| known(*self.is_gathered(block).then(gathered)?.get(&block.size)?))
            .or_else(|| self.is_scratch(block).then_some(BlockShape::Scratch(block.size)))
    }

    /// Whether a block that was made for no tensor is freed before any other line allocates.
    fn is_scratch(&self, block: &Lifetime) -> bool {
        let is_alone = || {
            let later = self.scratch_cursor.after(&self.lifetimes, |it| it.from <= block.from);
            let mut meanwhile =
                self.lifetimes[later..].iter().take_while(|it| it.from <= block.released);
            meanwhile.by_ref().take(MAX_BLOCKS_OF_AN_OPERATOR).all(|it| it.stack == block.stack)
                && meanwhile.next().is_none()
        };
        block.details.context != ContextId::default()
            && self.trace.contexts.has_shapes()
            && ![LaneId::PINNED, LaneId::SHARED].contains(&block.lane)
            && block.until <= self.history.event_count()
            && is_alone()
    }

    fn is_gathered(&self, block: &Lifetime) -> bool {
        self.roles.of(block.stack).sharded_kind == Some(Kind::Parameters)
    }

    /// FSDP creates a flat tensor for each gathered weight once. From then on it resizes that tensor's
    /// storage to nothing and back, which gives no shape. This finds those first shapes by their size.
    fn find_gathered_shapes(&self) -> HashMap<u64, ShapeId> {
        let mut shapes = HashMap::default();
        for block in self.lifetimes.iter().filter(|block| self.is_gathered(block)) {
            let shape = block.details.shape;
            if self.trace.contexts.shape(shape).is_some_and(|shape| shape.sizes.len() == 1) {
                // If two dtypes give the same size, neither is sure.
                let known = shapes.entry(block.size).or_insert(shape);
                *known = if *known == shape { shape } else { ShapeId::default() };
            }
        }
        shapes
    }
}
