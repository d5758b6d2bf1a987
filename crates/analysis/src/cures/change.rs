//! The changes that `advise` can suggest, and what each of them costs.

use super::allocator_settings::Trial;
use super::autocast::{self, Autocast};
use super::checkpoint::{self, Checkpoint};
use super::chunk_loss::ChunkLoss;
use super::job::Job;
use super::no_grad::NoGrad;
use super::optimizers::{self, Optimizer};
use super::release::Release;
use super::remedies::{Means, Remedy};
use super::schedule::{Bound, Schedule};
use super::shard::Shard;
use super::smaller_batch::SmallerBatch;
use crate::detect::Detector;
use crate::index::site::Site;

/// The forward pass is a third of a step's arithmetic.
pub const FORWARD_SHARE: f64 = 1.0 / 3.0;

/// These shares of a step's time only put the cures in order. No message gives them.
const CHUNKING_TIME: f64 = 0.03;
const TIME_OF_HALVING_THE_BATCH: f64 = 0.05;

/// Changes are applied in the order of these variants, because each builds on those before it.
#[derive(Debug, Clone)]
pub enum Change<'a> {
    Release(Release),
    Remedy(Remedy<'a>),
    NoGrad(NoGrad),
    FusedOptimizer(Optimizer),
    Optimizer8Bit(Optimizer),
    Autocast(Autocast),
    SmallerBatch(SmallerBatch),
    ChunkLoss(ChunkLoss),
    Checkpoint(Checkpoint<'a>),
    Shard(Shard<'a>),
    Allocator(Trial),
}

impl Change<'_> {
    /// The cure's `kind` in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Release(_) => "release",
            Self::Remedy(it) => match it.means {
                Means::FusedAttention => "fused_attention",
                Means::BucketView => "bucket_view",
                Means::FewerLogits => "chunk_loss",
            },
            Self::NoGrad(_) => "no_grad",
            Self::FusedOptimizer(_) => "fused_optimizer",
            Self::Optimizer8Bit(_) => "optimizer_8bit",
            Self::Autocast(_) => "autocast",
            Self::SmallerBatch(_) => "smaller_batch",
            Self::ChunkLoss(_) => "chunk_loss",
            Self::Checkpoint(_) => "checkpoint",
            Self::Shard(_) => "shard",
            Self::Allocator(_) => "allocator",
        }
    }

    pub fn apply<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
        match self {
            Self::Release(it) => it.apply(schedule, bound),
            Self::Remedy(it) => it.apply(job, schedule, bound),
            Self::NoGrad(it) => it.apply(job, schedule, bound),
            Self::FusedOptimizer(it) => it.fuse(job, schedule),
            Self::Optimizer8Bit(_) => optimizers::use_8bit(job, schedule, bound),
            Self::Autocast(_) => autocast::apply(job, schedule, bound),
            Self::SmallerBatch(it) => it.apply(job, schedule, bound),
            Self::ChunkLoss(it) => it.apply(job, schedule),
            Self::Checkpoint(it) => it.apply(job, schedule, bound),
            Self::Shard(it) => it.apply(job, schedule, bound),
            Self::Allocator(_) => {}
        }
    }

    pub fn site(&self, job: &Job<'_>) -> Option<Site> {
        match self {
            Self::Release(Release { site, .. })
            | Self::NoGrad(NoGrad { site, .. })
            | Self::FusedOptimizer(Optimizer { site, .. })
            | Self::Optimizer8Bit(Optimizer { site, .. })
            | Self::Autocast(Autocast { site })
            | Self::SmallerBatch(SmallerBatch { site, .. })
            | Self::ChunkLoss(ChunkLoss { site, .. })
            | Self::Shard(Shard { site, .. }) => site.clone(),
            Self::Remedy(it) => it.cause.site().cloned(),
            Self::Checkpoint(it) => match checkpoint::idle(job) {
                Some(cause) => cause.site().cloned(),
                None => job.line_to_change(&[]).or_else(|| it.group.site.clone()),
            },
            Self::Allocator(_) => None,
        }
    }

    /// How many GPUs the job needs beyond those that it has.
    pub fn added_gpus(&self) -> u32 {
        if let Self::Shard(it) = self { it.ranks - it.recorded_ranks } else { 0 }
    }

    /// Whether the job computes other numbers than before, beyond the order of its sums.
    pub fn loses_precision(&self) -> bool {
        matches!(self, Self::Optimizer8Bit(_) | Self::Autocast(_))
    }

    /// A rough share by which the change slows a step.
    pub fn added_time(&self, job: &Job<'_>) -> f64 {
        match self {
            // The job has chosen to pay for checkpoints already.
            Self::Checkpoint(_) if checkpoint::idle(job).is_some() => 0.0,
            Self::Checkpoint(it) => FORWARD_SHARE * checkpoint::repeated_share(job, *it),
            Self::ChunkLoss(_) => CHUNKING_TIME,
            Self::SmallerBatch(it) => TIME_OF_HALVING_THE_BATCH * (it.parts as f64).log2(),
            _ => 0.0,
        }
    }
}
