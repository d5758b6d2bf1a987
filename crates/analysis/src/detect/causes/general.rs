//! The largest kind of memory that the job needs as it is written, and which cures apply to it.

use memgauge_trace::LayerId;

use super::scene::Scene;
use super::{Cause, Problem, optimizer};
use crate::index::batch::Batch;
use crate::index::block_facts::{bytes_of, grouped};
use crate::index::kinds::Kind;
use crate::index::live_blocks::LiveBlock;
use crate::index::stack_roles::Phase;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum General {
    Activations {
        batch: Batch,
        is_checkpointed: bool,
        is_float32: bool,
    },
    /// What a model computes with when it saves nothing for a backward pass.
    Temporaries {
        batch: Batch,
    },
    ModelState(ModelState),
    /// What a model keeps from one call to the next, such as a cache of keys and values.
    ModelCache {
        batch: Batch,
    },
    /// Tensors that the job made outside any model.
    Tensors,
    Fragmentation,
    PendingFrees,
    OutsideAllocator,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ModelState {
    pub parameters: u64,
    pub gradients: u64,
    /// This includes the state that is still to come.
    pub optimizer_state: u64,
    pub is_sharded: bool,
    pub is_float32: bool,
}

impl General {
    pub fn name(self) -> &'static str {
        match self {
            Self::Activations { .. } => "activations",
            Self::Temporaries { .. } => "temporaries",
            Self::ModelState(_) => "model_state",
            Self::ModelCache { .. } => "model_cache",
            Self::Tensors => "tensors",
            Self::Fragmentation => "fragmentation",
            Self::PendingFrees => "pending_frees",
            Self::OutsideAllocator => "outside_allocator",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Activations,
    Temporaries,
    ModelState,
    ModelCache,
    Tensors,
}

pub fn find(scene: &Scene<'_, '_>) -> Option<Cause> {
    let known = scene.unclaimed(|block| block.kind != Kind::BeforeRecording);
    let mut groups = grouped(known, |block| group_of(scene, block));
    // Where the model's state fits, the batch is far easier to change, even if it takes less.
    let (state, usable) = (model_state(scene), scene.bytes - scene.request.as_ref()?.lifetime.size);
    let state_bytes =
        state.parameters.saturating_add(state.gradients).saturating_add(state.optimizer_state);
    let is_too_large = state_bytes > usable / 10 * 9;
    let has_other = groups
        .iter()
        .any(|(&group, blocks)| group != Group::ModelState && bytes_of(blocks) > scene.bytes / 10);
    groups.retain(|&group, _| (group == Group::ModelState) == (is_too_large || !has_other));
    let (group, blocks) = groups.into_iter().max_by_key(|(_, blocks)| bytes_of(blocks))?;
    let general = match group {
        Group::Activations => General::Activations {
            batch: batch(scene),
            is_checkpointed: scene.all.iter().any(|block| scene.role(block).is_checkpointed),
            is_float32: is_float32(scene, &blocks),
        },
        Group::Temporaries => General::Temporaries { batch: batch(scene) },
        Group::ModelState => General::ModelState(state),
        Group::ModelCache => General::ModelCache { batch: batch(scene) },
        Group::Tensors => General::Tensors,
    };
    let claim = scene.claim(Problem::General(general), &blocks);
    Some(if group == Group::ModelState {
        claim.freeing(state_bytes.max(bytes_of(&blocks))).cause
    } else {
        claim.cause
    })
}

fn group_of(scene: &Scene<'_, '_>, block: &LiveBlock) -> Group {
    let is_in_model = scene.context(block).layer != LayerId::default()
        || scene.role(block).outermost_forward.is_some();
    let has_shapes = scene.index.trace.contexts.has_shapes();
    match (block.kind, block.phase) {
        _ if block.kind.is_model_state() || scene.role(block).builds_model => Group::ModelState,
        (_, Some(Phase::Optimizer)) => Group::ModelState,
        (_, Some(Phase::Backward)) => Group::Activations,
        (Kind::Other, Some(Phase::Inference)) if is_in_model => Group::ModelCache,
        (_, Some(Phase::Inference)) if is_in_model && !scene.context(block).builds_graph => {
            Group::Temporaries
        }
        // A frozen model's first call builds no graph.
        (_, Some(Phase::Forward)) if has_shapes && !builds_any_graph(scene, block) => {
            Group::Temporaries
        }
        (_, Some(Phase::Forward | Phase::Inference))
            if is_in_model || scene.context(block).builds_graph =>
        {
            Group::Activations
        }
        _ => Group::Tensors,
    }
}

fn builds_any_graph(scene: &Scene<'_, '_>, block: &LiveBlock) -> bool {
    scene.context(block).builds_graph
        || scene
            .index
            .calls
            .at(block.lifetime.from)
            .is_some_and(|(call, _)| call.flags.uses_autograd())
}

/// The state of the model once an update has run.
pub fn model_state(scene: &Scene<'_, '_>) -> ModelState {
    let groups = scene.setup.iter().flat_map(|setup| &setup.parameter_groups);
    let trainable = crate::index::total(groups.map(|group| group.trainable_bytes));
    let weights: Vec<_> = scene.all.iter().filter(|it| it.kind == Kind::Parameters).collect();
    let to_come = scene.setup.as_ref().map_or(0, optimizer::state_to_come);
    ModelState {
        parameters: bytes_of(&weights),
        gradients: scene.bytes_of_kind(Kind::Gradients).max(trainable.min(bytes_of(&weights))),
        optimizer_state: scene.bytes_of_kind(Kind::OptimizerState).saturating_add(to_come),
        is_sharded: scene.index.is_sharded(),
        is_float32: is_float32(scene, &weights),
    }
}

fn is_float32(scene: &Scene<'_, '_>, blocks: &[&LiveBlock]) -> bool {
    let others =
        blocks.iter().filter(|it| scene.shape(it).is_none_or(|it| &*it.dtype != "float32"));
    crate::index::total(others.map(|block| block.lifetime.size)) < bytes_of(blocks) / 4
}

fn batch(scene: &Scene<'_, '_>) -> Batch {
    let data = scene.all.iter().filter(|block| scene.is_data(block));
    scene.index.batch(data.map(|block| &block.lifetime), scene.iteration_start)
}
