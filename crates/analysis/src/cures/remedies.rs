//! The cures for those causes of a report that make some tensors unnecessary.

use foldhash::HashSet;

use super::chunk_loss::CHUNKS;
use super::job::Job;
use super::schedule::{Block, Bound, Extent, Schedule};
use crate::detect::causes::distributed::Distributed;
use crate::detect::causes::outsized_tensor::OutsizedTensor;
use crate::detect::causes::scene::Claim;
use crate::detect::causes::{Cause, Problem};
use crate::index::kinds::Kind;
use crate::index::lifetimes::BlockKey;
use crate::index::stack_roles::Phase;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Means {
    /// An attention kernel that stores no scores.
    FusedAttention,
    /// DDP's gradients become views of its buckets.
    BucketView,
    /// Inference computes the head in chunks, or for the last position only.
    FewerLogits,
}

#[derive(Debug, Clone)]
pub struct Remedy<'a> {
    pub means: Means,
    pub cause: &'a Cause,
    /// The blocks that are like the claimed ones, in every iteration.
    blocks: HashSet<BlockKey>,
    /// The other blocks of the same lines, which a fused kernel may or may not need.
    beside: HashSet<BlockKey>,
}

pub fn means(cause: &Cause) -> Option<Means> {
    use OutsizedTensor::{ExplicitAttention, Logits, MathAttention};
    match cause.problem {
        Problem::OutsizedTensor(MathAttention | ExplicitAttention) => Some(Means::FusedAttention),
        Problem::OutsizedTensor(Logits { is_training: false, .. }) => Some(Means::FewerLogits),
        Problem::Distributed(Distributed::DdpBuckets) => Some(Means::BucketView),
        _ => None,
    }
}

pub fn find<'a>(job: &'a Job<'_>) -> Vec<Remedy<'a>> {
    let remedy = |claim: &'a Claim| {
        let (blocks, beside) = alike(job, claim);
        Some(Remedy { means: means(&claim.cause)?, cause: &claim.cause, blocks, beside })
    };
    job.claims.iter().filter(|claim| means(&claim.cause).is_some()).filter_map(remedy).collect()
}

/// The blocks that have the form of the claimed ones, and the others that their lines allocate.
///
/// Scores and logits are made in a row of operators, of which only some results are live at once. So
/// they are recognised by their last dimension and their number of elements.
fn alike(job: &Job<'_>, claim: &Claim) -> (HashSet<BlockKey>, HashSet<BlockKey>) {
    let keys: HashSet<_> = claim.blocks.iter().collect();
    let claimed = || job.blocks.iter().filter(|block| keys.contains(&block.origin.key()));
    let form = |block: &Block<'_>| match job.shape(block) {
        Some(shape) => (shape.elements(), shape.sizes.last().copied()),
        None => (block.size, None),
    };
    let line = |block: &Block<'_>| {
        let forward = job.index.trace.contexts.get(block.origin.details.context).forward_stack;
        let stack = if block.phase == Phase::Backward { forward } else { block.origin.stack };
        job.index.trace.stacks.walk(stack).next()
    };
    let forms: HashSet<_> = claimed().map(form).collect();
    let data = || job.blocks.iter().filter(|block| block.extent == Extent::Batch);
    // In another iteration, the same line makes them for another length.
    let place = |block: &Block<'_>| (line(block), job.shape(block).map(|it| it.sizes.len()));
    let places: HashSet<_> = data().filter(|it| forms.contains(&form(it))).map(place).collect();
    let is_square = |sizes: &[u64]| matches!(sizes, [.., rows, columns] if rows == columns);
    let is_alike = |block: &&Block<'_>| {
        let has_the_form = job.shape(block).is_some_and(|shape| {
            is_square(&shape.sizes)
                || forms.iter().any(|form| form.1 == shape.sizes.last().copied())
        });
        forms.contains(&form(block)) || has_the_form && places.contains(&place(block))
    };
    let lines: HashSet<_> = places.iter().filter_map(|&(line, _)| line).collect();
    let beside = data().filter(|block| line(block).is_some_and(|line| lines.contains(&line)));
    let key = |block: &Block<'_>| block.origin.key();
    (data().filter(is_alike).map(key).collect(), beside.map(key).collect())
}

impl Remedy<'_> {
    pub fn apply<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
        for block in schedule {
            let key = block.origin.key();
            match (self.means, bound) {
                (Means::BucketView, _)
                    if (block.kind, block.phase) == (Kind::Gradients, Phase::Backward) =>
                {
                    *block = job.temporary_copy(block);
                }
                (Means::BucketView, _) => {}
                (Means::FewerLogits, Bound::Likely | Bound::Most) if self.blocks.contains(&key) => {
                    block.size = block.size.div_ceil(CHUNKS);
                }
                _ if self.blocks.contains(&key) => block.size = 0,
                (Means::FusedAttention, Bound::Least) if self.beside.contains(&key) => {
                    block.size = 0
                }
                _ => {}
            }
        }
    }
}
