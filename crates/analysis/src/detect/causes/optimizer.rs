//! The memory that torch's optimizers take: temporaries in each update, and state in the first.

use memgauge_trace::{ParameterGroup, TrainingSetup};

use super::Problem;
use super::scene::{Claim, Scene};
use crate::index::block_facts::bytes_of;
use crate::index::kinds::Kind;
use crate::index::operations::Operation;
use crate::index::total;

/// The temporaries of an update with `foreach`.
#[derive(Debug, Clone)]
pub struct Temporaries {
    /// The class of the optimizer, if it is known.
    pub optimizer: Option<String>,
}

impl Temporaries {
    pub fn has_fused_form(&self) -> bool {
        self.optimizer.as_deref().is_none_or(|class| ["Adam", "AdamW", "SGD"].contains(&class))
    }
}

pub fn temporaries(scene: &Scene<'_, '_>) -> Vec<Claim> {
    let blocks = scene.unclaimed(|block| {
        scene.role(block).operation == Some(Operation::ForeachUpdate)
            && block.kind != Kind::OptimizerState
    });
    if blocks.is_empty() {
        return Vec::new();
    }
    let largest = scene.setup.as_ref().and_then(largest_group);
    let optimizer = largest.map(|group| group.optimizer.clone());
    let line = optimizer.as_ref().and_then(|class| scene.line_with(&[&format!("{class}(")]));
    // A failure comes partway through the temporaries, which would cover the whole group.
    let whole =
        largest.filter(|_| scene.request.is_some()).map_or(0, |group| group.trainable_bytes);
    let claim = scene.claim(Problem::OptimizerTemporaries(Temporaries { optimizer }), &blocks);
    vec![claim.freeing(bytes_of(&blocks).max(whole)).changed_at(line)]
}

pub fn largest_group(setup: &TrainingSetup) -> Option<&ParameterGroup> {
    setup.parameter_groups.iter().max_by_key(|group| group.trainable_bytes)
}

/// The state that the optimizers have yet to create. Only torch's own are counted.
pub fn state_to_come(setup: &TrainingSetup) -> u64 {
    let groups = setup.parameter_groups.iter().filter(|group| group.is_from_torch);
    total(groups.map(|group| group.bytes_without_state.saturating_mul(tensors_per_weight(group))))
}

fn tensors_per_weight(group: &ParameterGroup) -> u64 {
    let has = |option: &str| u64::from(group.options.iter().any(|it| it == option));
    match &*group.optimizer {
        "Adam" | "AdamW" => 2 + has("amsgrad"),
        "NAdam" | "RAdam" | "Adamax" | "Adadelta" | "Rprop" => 2,
        "RMSprop" => 1 + has("momentum") + has("centered"),
        "SGD" => has("momentum"),
        "ASGD" | "Muon" => 1,
        _ => 0,
    }
}
