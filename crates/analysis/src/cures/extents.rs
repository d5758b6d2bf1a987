//! Works out whether the size of each block goes with the batch or with the weights.

use foldhash::HashMap;

use super::schedule::{Block, Extent};
use crate::index::device::DeviceIndex;
use crate::index::kinds::Kind;
use crate::index::shapes::BlockShape;
use crate::index::stack_roles::Phase;

/// `blocks` are in the order of their allocation.
pub fn assign(index: &DeviceIndex<'_>, blocks: &mut [Block<'_>]) {
    blocks.iter_mut().for_each(|block| block.extent = by_itself(index, block));
    let operator = |block: &Block<'_>| (block.phase, index.module_of(block.origin));
    for same in blocks.chunk_by_mut(|a, b| operator(a) == operator(b)) {
        find_copies_of_weights(index, same);
    }
}

fn by_itself(index: &DeviceIndex<'_>, block: &Block<'_>) -> Extent {
    let origin = block.origin;
    let is_set_up = origin.inherited || index.roles.of(origin.stack).builds_model;
    // The workspaces of cuBLAS are powers of two, whatever they are used for.
    let is_workspace = matches!(index.shape_of(origin), Some(BlockShape::Scratch(bytes)) if bytes.is_power_of_two());
    let is_in_a_pass = matches!(block.phase, Phase::Forward | Phase::Backward | Phase::Inference);
    let is_lasting = index.steps.survived(origin) >= 2
        || block.kind == Kind::Other && !is_in_a_pass && index.steps.before(origin.from) == 0;
    match () {
        _ if block.kind.is_model_state() || block.phase == Phase::Optimizer => Extent::Weights,
        _ if is_set_up || is_workspace || is_lasting => Extent::Fixed,
        _ => Extent::Batch,
    }
}

/// Marks the casts of a layer's weights, and the gradients that are added to earlier ones.
///
/// An activation can have as many elements as a weight. So the output of a forward pass never counts,
/// and in each dtype only as many blocks do as the layer has weights of that size.
fn find_copies_of_weights(index: &DeviceIndex<'_>, blocks: &mut [Block<'_>]) {
    let layer = index.module_of(blocks[0].origin).and_then(|module| index.layers.get(&module));
    let Some(weights) = layer.map(|it| &it.parameter_elements).filter(|it| !it.is_empty()) else {
        return;
    };
    let is_backward =
        blocks[0].phase == Phase::Backward && !index.roles.of(blocks[0].origin.stack).recomputes;
    let shaped = blocks.iter_mut().filter(|block| block.extent != Extent::Fixed);
    let mut shaped: Vec<_> = shaped
        .filter_map(|it| Some((index.trace.contexts.shape(it.origin.details.shape)?, it)))
        .collect();
    if !is_backward {
        shaped.pop();
    }
    shaped.sort_by_key(|(_, block)| block.extent != Extent::Weights);
    let mut found = HashMap::<_, usize>::default();
    for (shape, block) in shaped {
        let count = found.entry((shape.elements(), &shape.dtype)).or_default();
        if *count < weights.iter().filter(|&&it| it == shape.elements()).count() {
            *count += 1;
            block.extent = Extent::Weights;
            if is_backward && index.is_size_of_a_weight(block.size) {
                block.kind = Kind::Gradients;
            }
        }
    }
}
