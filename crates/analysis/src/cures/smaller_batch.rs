//! A smaller batch. In training, gradients are accumulated to make up for it.

use foldhash::HashSet;

use super::job::Job;
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::index::batch::Batch;
use crate::index::kinds::Kind;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;

/// The most parts that a batch is cut into.
const MAX_PARTS: u64 = 1024;

#[derive(Debug, Clone)]
pub struct SmallerBatch {
    pub is_inference: bool,
    /// The batch as it was recorded.
    pub recorded: Batch,
    /// How many of the new batches make up the old one.
    pub parts: u64,
    pub has_batch_norm: bool,
    pub site: Option<Site>,
}

/// The smaller batches for training or for inference, the largest first.
pub fn options(job: &Job<'_>, is_inference: bool) -> Vec<SmallerBatch> {
    let phase = if is_inference { Phase::Inference } else { Phase::Forward };
    let data = job.blocks.iter().filter(|block| block.extent == Extent::Batch);
    let Some(largest) = data.filter(|it| it.phase == phase).max_by_key(|it| it.size) else {
        return Vec::new();
    };
    let moment = largest.from.moment;
    let (start, end) = match job.pass_at(moment).filter(|_| !is_inference) {
        Some(pass) => (pass.forward, pass.backward),
        None => {
            let end = job.index.phases.next(phase, moment).map_or(moment, |span| span.last);
            let next_call = job.index.calls.next_start(moment).unwrap_or(end);
            (job.index.iteration_start(moment), end.min(next_call))
        }
    };
    // The inputs may have been made before the iteration began.
    let first_own = job.between(start, end).iter().find(|it| it.phase == phase);
    let first_own = first_own.map_or(start, |block| block.from.moment);
    let batch_among = |extents: &[Extent]| {
        let seen = job.blocks.iter().filter(|block| {
            extents.contains(&block.extent)
                && block.from.moment <= end
                && block.until.moment > first_own
        });
        job.index.batch(seen.map(|block| block.origin), start)
    };
    // A job may make its one input before its loop, and that is known only by agreeing with the model.
    let recorded =
        match (batch_among(&[Extent::Batch]), batch_among(&[Extent::Batch, Extent::Fixed])) {
            (Batch::Unknown, agreed @ Batch::Many(Some(_))) => agreed,
            (batch, _) => batch,
        };
    let dividing = |sizes: [u64; 2]| {
        let all = 2..=sizes[0].min(sizes[1]).min(MAX_PARTS);
        all.filter(|parts| *parts == 2 || sizes.iter().all(|size| size % parts == 0)).collect()
    };
    let parts = match recorded {
        Batch::One => Vec::new(),
        Batch::Many(Some(size)) => dividing([size; 2]),
        Batch::Either(sizes) => dividing(sizes),
        Batch::Many(None) | Batch::Unknown => vec![2],
    };
    let line = job.line_to_change(&["batch_size=", "batch_size ="]);
    let site = line.or_else(|| job.call_site(largest)).or_else(|| job.site(largest));
    let has_batch_norm = job.runs_code_in("torch/nn/modules/batchnorm.py");
    let option =
        |parts| SmallerBatch { is_inference, recorded, parts, has_batch_norm, site: site.clone() };
    parts.into_iter().map(option).collect()
}

impl SmallerBatch {
    /// The recorded size and the new one, if they are known.
    pub fn sizes(&self) -> Option<(u64, u64)> {
        let Batch::Many(Some(size)) = self.recorded else { return None };
        Some((size, size.div_ceil(self.parts)))
    }

    pub fn apply<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
        let factor =
            self.sizes().map_or(1.0 / self.parts as f64, |(old, new)| new as f64 / old as f64);
        // Where old gradients stay through a forward pass, the new ones take their place.
        let mut with_gradients = HashSet::default();
        for old in schedule.iter().filter(|block| block.kind == Kind::Gradients) {
            let later =
                &job.passes[job.passes.partition_point(|it| it.forward < old.from.moment)..];
            let outlived = later.iter().take_while(|it| it.forward + 1 < old.until.moment);
            with_gradients.extend(outlived.map(|pass| pass.forward));
        }
        let mut added = Vec::new();
        for block in schedule.iter_mut().filter(|it| is_inference(job, it) == self.is_inference) {
            if follows_batch(job, block, bound) {
                block.scale(factor);
            } else if let Some(pass) = job.pass_at(block.from.moment)
                && (block.kind, block.phase) == (Kind::Gradients, Phase::Backward)
                && block.until.moment > pass.end
            {
                // From the second part on, the gradient is there already, and the new one is added to it.
                added.push(job.temporary_copy(block));
                let start = if with_gradients.contains(&pass.forward) {
                    pass.backward
                } else {
                    pass.forward
                };
                (block.from, block.phase) = (Time::after(start, Slot::Return), Phase::Other);
            }
        }
        schedule.extend(added);
    }
}

/// An input belongs to the pass that follows it.
fn is_inference(job: &Job<'_>, block: &Block<'_>) -> bool {
    let spans = &job.index.phases.all;
    let next = spans.get(spans.partition_point(|span| span.last < block.origin.from));
    next.or(spans.last()).is_some_and(|span| span.phase == Phase::Inference)
}

fn follows_batch(job: &Job<'_>, block: &Block<'_>, bound: Bound) -> bool {
    let is_shared_by_all_rows = match job.shape(block) {
        Some(shape) => shape.sizes.first().is_none_or(|&rows| rows == 1),
        // With no shape, a block that is as large as a weight may be a copy of one.
        None => {
            bound == Bound::Most
                && !job.index.trace.contexts.has_shapes()
                && job.index.is_size_of_a_weight(block.size)
        }
    };
    block.extent == Extent::Batch && !is_shared_by_all_rows
}
