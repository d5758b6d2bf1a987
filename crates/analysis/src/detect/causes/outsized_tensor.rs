//! Tensors that take much of the memory by themselves: logits, attention scores and dense masks.

use foldhash::HashSet;
use memgauge_trace::Shape;

use super::Problem;
use super::scene::{Claim, Scene};
use crate::index::block_facts::{bytes_of, forward_frame, grouped};
use crate::index::kinds::Kind;
use crate::index::live_blocks::LiveBlock;
use crate::index::operations::Operation;
use crate::index::stack_roles::Phase;

/// Below this length, a matrix over all pairs of positions is no larger than a layer's other tensors.
const MIN_POSITIONS: u64 = 256;

/// With fewer classes than this, logits are no larger than a layer's other tensors.
pub const MIN_CLASSES: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutsizedTensor {
    Logits {
        classes: u64,
        /// Whether there is a copy in float32 beside one in a smaller dtype.
        is_upcast: bool,
        is_training: bool,
    },
    /// `scaled_dot_product_attention` has fallen back on its math kernel.
    MathAttention,
    /// Attention that is written out with matrix products and a softmax.
    ExplicitAttention,
    DenseMask {
        is_block_mask: bool,
    },
    /// Any other tensor with an element for each pair of positions.
    Pairwise,
    Other {
        is_request: bool,
    },
}

impl OutsizedTensor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Logits { .. } => "logits",
            Self::MathAttention | Self::ExplicitAttention => "attention_scores",
            Self::DenseMask { .. } => "dense_mask",
            Self::Pairwise | Self::Other { .. } => "outsized_tensor",
        }
    }
}

/// A tensor and its copies have the same number of elements, whatever their dtypes and views.
pub fn find(scene: &Scene<'_, '_>) -> Vec<Claim> {
    let by_elements = grouped(scene.unclaimed(|it| scene.is_data(it)), |block| {
        scene.shape(block).map(Shape::elements).ok_or(block.lifetime.size)
    });
    let large = by_elements.into_values().filter(|blocks| bytes_of(blocks) >= scene.bytes / 10);
    let claims = large.filter_map(|blocks| {
        let tensor = logits(scene, &blocks)
            .or_else(|| pairwise(scene, &blocks))
            .or_else(|| other(scene, &blocks))?;
        let mut claim = scene.claim(Problem::OutsizedTensor(tensor), &blocks);
        // The copies differ in their dtypes and views, so the largest stands for them.
        let dimensions = |block: &LiveBlock| scene.shape(block).map(|shape| shape.sizes.len());
        let largest = blocks.iter().max_by_key(|it| (it.lifetime.size, dimensions(it)))?;
        let facts = &mut claim.cause.facts;
        (facts.shape, facts.dtype) =
            scene.shape(largest).map(|it| (it.sizes.to_vec(), it.dtype.to_string())).unzip();
        facts.blocks_with_shape = blocks.len() as u64;
        let forward = forward_frame(largest, scene.index.sites);
        Some(claim.changed_at(forward.map(|frame| scene.index.sites.describe(frame))))
    });
    claims.collect()
}

fn weight_shapes<'a>(scene: &'a Scene<'_, '_>) -> impl Iterator<Item = &'a [u64]> {
    let weights = scene.all.iter().filter(|block| block.kind == Kind::Parameters);
    weights.filter_map(|block| Some(&*scene.shape(block)?.sizes))
}

/// The last dimension of logits comes out of a weight and goes into none.
fn logits(scene: &Scene<'_, '_>, blocks: &[&LiveBlock]) -> Option<OutsizedTensor> {
    let shapes =
        || blocks.iter().filter_map(|block| scene.shape(block)).filter(|it| it.sizes.len() > 1);
    let classes = *shapes().next()?.sizes.last().filter(|&&classes| classes >= MIN_CLASSES)?;
    let is_final_width = weight_shapes(scene).any(|it| matches!(it, [rows, _] if *rows == classes))
        && !weight_shapes(scene).any(|it| matches!(it, [_, columns] if *columns == classes));
    // The outputs of a fused projection are split and go into no weight either, but each layer has one.
    let layers = HashSet::from_iter(
        blocks
            .iter()
            .filter_map(|it| it.layer.as_ref())
            .filter(|it| !it.parameter_elements.is_empty()),
    );
    let producers =
        weight_shapes(scene).filter(|it| matches!(it, [rows, _] if *rows == classes)).count();
    let goes_into_a_loss =
        blocks.iter().any(|it| scene.role(it).operation == Some(Operation::CrossEntropy));
    let is_named_head = layers.iter().any(|layer| layer.path.ends_with("lm_head"));
    let dtypes = HashSet::from_iter(shapes().map(|shape| &*shape.dtype));
    (is_final_width && producers <= 2 && layers.len() <= 1 || goes_into_a_loss || is_named_head)
        .then(|| OutsizedTensor::Logits {
            classes,
            is_upcast: dtypes.contains("float32") && dtypes.len() > 1,
            is_training: blocks.iter().any(|block| {
                scene.context(block).builds_graph
                    || scene.index.phase(&block.lifetime) == Phase::Backward
            }),
        })
}

/// A tensor that has one length twice, and is made from much smaller ones that have it once. That
/// rules out square images, which have their side twice from the start.
fn pairwise(scene: &Scene<'_, '_>, blocks: &[&LiveBlock]) -> Option<OutsizedTensor> {
    let (index, first) = (scene.index, blocks.iter().min_by_key(|block| block.lifetime.from)?);
    let shape = scene.shape(first)?;
    let length =
        shape.sizes.windows(2).rev().find(|it| it[0] == it[1] && it[0] >= MIN_POSITIONS)?[0];
    let earlier = index.allocated_between(0, first.lifetime.from - 1).iter().rev();
    let mut earlier = earlier.filter_map(|block| index.trace.contexts.shape(block.details.shape));
    let count = |shape: &Shape| shape.sizes.iter().filter(|&&size| size == length).count();
    let is_from_a_sequence =
        earlier.any(|it| count(it) == 1 && it.elements() <= shape.elements() / 4);

    // The names and the code on the stack tell what the tensor is for.
    let says = |word| scene.code_says(first, word);
    let is_block_mask = scene.role(first).operation == Some(Operation::BuildsBlockMask);
    let is_float = shape.dtype.contains("float");
    // A model's width may equal the length, and then only the code can tell.
    let may_be_width = weight_shapes(scene).any(|sizes| sizes.contains(&length));
    let has_heads = shape.elements() / length > length
        && (shape.sizes.len() > 3 || says("softmax") || says("matmul") || says("@"));
    let is_from_a_layer =
        first.layer.as_ref().is_some_and(|layer| !layer.parameter_elements.is_empty());
    match () {
        _ if !is_from_a_sequence => None,
        _ if is_block_mask || !is_float => Some(OutsizedTensor::DenseMask { is_block_mask }),
        _ if says("scaled_dot_product_attention(") => {
            Some(match shape.sizes[..shape.sizes.len() - 2].iter().all(|&it| it == 1) {
                true => OutsizedTensor::DenseMask { is_block_mask },
                false => OutsizedTensor::MathAttention,
            })
        }
        _ if may_be_width && (is_from_a_layer || !has_heads) => None,
        _ if says("attention") || says("attn") || says("softmax") => {
            Some(OutsizedTensor::ExplicitAttention)
        }
        _ if says("mask") => Some(OutsizedTensor::DenseMask { is_block_mask }),
        _ => (!is_from_a_layer).then_some(OutsizedTensor::Pairwise),
    }
}

/// One tensor that is a third of the memory. In a model that runs, that calls for a smaller batch, as
/// its other activations do.
fn other(scene: &Scene<'_, '_>, blocks: &[&LiveBlock]) -> Option<OutsizedTensor> {
    let largest = blocks.iter().max_by_key(|block| block.lifetime.size)?;
    let is_request = scene.request.as_ref()?.lifetime.key() == largest.lifetime.key();
    let is_in_a_layer = match &largest.layer {
        Some(layer) => !layer.parameter_elements.is_empty(),
        // A snapshot does not know which layers have weights.
        None => scene.role(largest).outermost_forward.is_some(),
    };
    (largest.lifetime.size >= scene.bytes / 3 && !is_in_a_layer)
        .then_some(OutsizedTensor::Other { is_request })
}
