//! Accounts for all that is live at a failure or at the peak, and names what the user can change.
//!
//! The searches run from the most specific to the least. Each takes the blocks that it explains, so
//! that no memory is blamed twice.

pub mod distributed;
pub mod general;
pub mod graphs;
pub mod held;
pub mod kept;
pub mod optimizer;
pub mod outsized_iteration;
pub mod outsized_tensor;
pub mod scene;
pub mod stranded;

use std::cmp::Reverse;

use scene::{Claim, Scene};

use super::Detector;
use crate::index::block_facts::BlockFacts;
use crate::index::device::DeviceIndex;
use crate::index::site::Site;

/// A peak below this is not worth explaining, and on a device of unknown size neither is a mistake.
const MIN_BYTES: u64 = 32 << 20;

const SEARCHES: [fn(&Scene<'_, '_>) -> Vec<Claim>; 15] = [
    held::unreachable,
    kept::from_earlier_iterations,
    kept::joined_tensors,
    held::replaced_models,
    held::loaded_checkpoint,
    graphs::never_run_backward,
    graphs::idle_checkpointing,
    distributed::gathered_weights,
    distributed::unsharded_gradients,
    distributed::buckets,
    optimizer::temporaries,
    outsized_iteration::find,
    outsized_tensor::find,
    kept::previous_outputs,
    held::views,
];

/// Some memory that the user can do without.
#[derive(Debug, Clone)]
pub struct Cause {
    pub problem: Problem,
    /// What the cure frees. For a [`Problem::General`], it is all memory of that kind.
    pub bytes: u64,
    /// The line that allocated most of the memory.
    pub origin: Option<Site>,
    /// The line to change, if that is another one and is known.
    pub line_to_change: Option<Site>,
    pub facts: BlockFacts,
    /// Whether it is reported as a finding, although no request failed.
    pub is_finding: bool,
}

#[derive(Debug, Clone)]
pub enum Problem {
    Kept(kept::Kept),
    Held(held::Held),
    Graph(graphs::Graph),
    Distributed(distributed::Distributed),
    OptimizerTemporaries(optimizer::Temporaries),
    OutsizedIteration(outsized_iteration::OutsizedIteration),
    OutsizedTensor(outsized_tensor::OutsizedTensor),
    Stranded(stranded::Stranded),
    /// Memory that the job does need, as it is written.
    General(general::General),
}

impl Problem {
    /// The cause's `kind` in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Kept(it) => it.name(),
            Self::Held(it) => it.name(),
            Self::Graph(it) => it.name(),
            Self::Distributed(it) => it.name(),
            Self::OptimizerTemporaries(_) => "optimizer_temporaries",
            Self::OutsizedIteration(_) => "outsized_iteration",
            Self::OutsizedTensor(it) => it.name(),
            Self::Stranded(it) => it.name(),
            Self::General(it) => it.name(),
        }
    }

    /// Whether the memory buys nothing, so that it is worth a finding in a job that fits. The rest
    /// are defaults and trade-offs, or have findings of their own, as leaks and cycles do.
    fn is_mistake(&self) -> bool {
        match self {
            Self::Held(held) => held.is_mistake(),
            Self::Graph(_) | Self::Stranded(_) => true,
            Self::Distributed(it) => matches!(it, distributed::Distributed::OneUnit),
            Self::OutsizedTensor(it) => {
                matches!(it, outsized_tensor::OutsizedTensor::MathAttention)
            }
            _ => false,
        }
    }
}

impl Detector for Cause {
    /// The causes at the peak of a job that did not run out of memory.
    fn on_device(index: &DeviceIndex<'_>) -> Vec<Self> {
        if index.fatal_failure().is_some() || index.usage.peak.reserved < MIN_BYTES {
            return Vec::new();
        }
        let mut scene = Scene::at_peak(index);
        let mut causes = if index.ran_a_model() { specific(&mut scene) } else { Vec::new() };
        causes.extend(stranded::find(index, index.usage.end));
        causes.retain(|cause| cause.bytes >= scene.bytes / 10);
        let noticeable = index.capacity().map_or(0, |capacity| capacity / 100).max(MIN_BYTES);
        for cause in &mut causes {
            cause.is_finding = cause.problem.is_mistake() && cause.bytes >= noticeable;
        }
        causes.sort_by_key(|cause| Reverse(cause.bytes));
        causes
    }

    fn kind(&self) -> &'static str {
        self.problem.name()
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.bytes)
    }

    fn site(&self) -> Option<&Site> {
        self.line_to_change.as_ref().or(self.origin.as_ref())
    }

    fn is_finding(&self) -> bool {
        self.is_finding
    }
}

impl Cause {
    /// A cause that is not about live blocks.
    pub fn without_blocks(problem: Problem, bytes: u64, origin: Option<Site>) -> Self {
        let facts = BlockFacts::default();
        Self { problem, bytes, origin, line_to_change: None, facts, is_finding: false }
    }

    pub fn is_growing(&self) -> bool {
        matches!(self.problem, Problem::Kept(kept) if kept.is_growing())
    }

    /// Whether the job would have made more such memory, had it gone on.
    pub fn piles_up(&self) -> bool {
        self.is_growing() || matches!(&self.problem, Problem::Held(held) if held.piles_up())
    }
}

/// Runs every search, and takes the blocks that they explain out of the scene.
pub fn specific(scene: &mut Scene<'_, '_>) -> Vec<Cause> {
    claims(scene).into_iter().map(|claim| claim.cause).collect()
}

/// The same causes, with their blocks.
pub fn claims(scene: &mut Scene<'_, '_>) -> Vec<Claim> {
    let mut causes = Vec::new();
    for search in SEARCHES {
        for claim in search(scene) {
            // Ignore causes under 1% of the memory.
            if claim.cause.bytes > scene.bytes / 100 {
                scene.settle(&claim);
                causes.push(claim);
            }
        }
    }
    causes
}

/// Ranks the causes of a failure, given how much less the job must use to fit, if that is known.
///
/// What the job needs as it is written is a cause too, unless removing the others is enough.
pub fn rank(mut causes: Vec<Cause>, scene: &Scene<'_, '_>, shortfall: Option<u64>) -> Vec<Cause> {
    causes.retain(|it| it.bytes >= (scene.bytes / 10).min(shortfall.unwrap_or(u64::MAX)));
    let freed = crate::index::total(causes.iter().map(|cause| cause.bytes));
    // With an unknown shortfall, a sixth of the memory is taken to be enough. That is one of the
    // five or six copies of the weights that a job with Adam has at most.
    let is_enough =
        causes.iter().any(Cause::piles_up) || freed >= shortfall.unwrap_or(scene.bytes / 6);
    let is_only_cause = causes.is_empty();
    if is_only_cause || !is_enough {
        causes.extend(
            general::find(scene).filter(|it| is_only_cause || it.bytes >= scene.bytes / 10),
        );
    }
    causes.sort_by_key(|cause| Reverse(cause.bytes));
    causes
}
