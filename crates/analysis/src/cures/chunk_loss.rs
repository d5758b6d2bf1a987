//! The head and the loss in chunks of positions, each under activation checkpointing, so that only
//! one chunk's logits exist at a time.

use foldhash::HashSet;

use super::job::Job;
use super::schedule::{Block, Extent, Schedule, Slot, Time};
use crate::detect::causes::outsized_tensor::MIN_CLASSES;
use crate::index::kinds::Kind;
use crate::index::lifetimes::BlockKey;
use crate::index::operations::Operation;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;

/// With this many chunks the logits no longer matter, and each product is still large enough to be fast.
pub const CHUNKS: u64 = 8;

/// A loss allocates fewer blocks than this, forward or backward.
const MAX_BLOCKS_OF_A_LOSS: usize = 64;

#[derive(Debug, Clone)]
pub struct ChunkLoss {
    pub site: Option<Site>,
    /// The logits, their copies and their gradients.
    logits: HashSet<BlockKey>,
    /// For each pass, the moments around the backward pass of the loss and the head.
    backward: Vec<(u64, u64)>,
}

pub fn find(job: &Job<'_>) -> Option<ChunkLoss> {
    let mut found = ChunkLoss { site: None, logits: HashSet::default(), backward: Vec::new() };
    let unfinished = job.passes.last().map_or(*job.span.start(), |pass| pass.end);
    let passes = job.passes.iter().map(|pass| (pass.forward, pass.backward, pass.end));
    for (start, middle, end) in passes.chain([(unfinished, *job.span.end(), *job.span.end())]) {
        let data =
            |after, until| job.between(after, until).iter().filter(|it| it.extent == Extent::Batch);
        let forward = data(start, middle).filter(|block| block.phase == Phase::Forward);
        let mut tail: Vec<_> = forward.rev().take(MAX_BLOCKS_OF_A_LOSS).collect();
        tail.reverse();
        let Some(is_logits) = recognise(job, &tail) else { continue };
        tail.retain(|block| is_logits(block));
        let place = |block: &&Block<'_>| (block.origin.stack, block.origin.details.context);
        let mut places: Vec<_> = tail.iter().map(place).collect();
        places.dedup();
        let is_chunked = places.iter().skip(1).any(|it| *it == places[0])
            || tail.iter().any(|block| job.index.roles.of(block.origin.stack).is_checkpointed);
        if is_chunked {
            return None;
        }
        let backward: Vec<_> =
            data(middle, end).take(MAX_BLOCKS_OF_A_LOSS).filter(|it| is_logits(it)).collect();
        found.backward.extend(
            backward.iter().map(|it| it.until.moment).max().map(|it| (middle, it.min(end))),
        );
        found.site = tail.last().and_then(|block| job.site(block));
        found.logits.extend(tail.iter().chain(&backward).map(|block| block.origin.key()));
    }
    found.site = job.line_to_change(&[]).or(found.site);
    (!found.logits.is_empty()).then_some(found)
}

/// A test for the logits of a forward pass that ends with the blocks in `tail`, if it has large ones.
fn recognise<'a, 'b>(
    job: &'b Job<'a>,
    tail: &[&Block<'_>],
) -> Option<impl Fn(&Block<'_>) -> bool + use<'a, 'b>> {
    let is_in_loss = |block: &&&Block<'_>| {
        job.index.roles.of(block.origin.stack).operation == Some(Operation::CrossEntropy)
    };
    let has_weights =
        |it: &&Block<'_>| job.layer(it).is_some_and(|it| !it.parameter_elements.is_empty());
    let from_head = &tail[tail.iter().rposition(has_weights).unwrap_or(0)..];
    let is_width_of_head = |width: &u64| {
        let mut weights = job.weights().filter_map(|weight| job.shape(weight));
        *width >= MIN_CLASSES && weights.any(|it| matches!(*it.sizes, [rows, _] if rows == *width))
    };
    // The first tensor that is wider than the one before it comes out of the head.
    let widths = from_head.iter().filter_map(|it| job.shape(it)).filter(|it| it.sizes.len() > 1);
    let widths = widths.filter_map(|shape| shape.sizes.last().copied());
    let in_loss = tail.iter().filter(is_in_loss).max_by_key(|block| block.size);
    let of_loss = in_loss.and_then(|block| job.shape(block)?.sizes.get(1).copied());
    let classes = of_loss.or(widths.max().filter(is_width_of_head)).filter(|&it| it >= MIN_CLASSES);
    // A snapshot has only the sizes, of which a 16-bit copy has half.
    let size = in_loss.map(|block| block.size).filter(|_| !job.index.trace.contexts.has_shapes());
    (classes.is_some() || size.is_some()).then_some(move |block: &Block<'_>| match size {
        Some(size) => [size, size / 2].contains(&block.size),
        None => job
            .shape(block)
            .is_some_and(|it| it.sizes.iter().skip(1).any(|&it| Some(it) == classes)),
    })
}

impl ChunkLoss {
    pub fn has_logits_in(&self, block: &Block<'_>) -> bool {
        self.logits.contains(&block.origin.key())
    }

    pub fn apply<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>) {
        let mut added = Vec::new();
        for block in schedule.iter_mut() {
            let moment = block.from.moment;
            let backward = self.backward.get(self.backward.partition_point(|it| it.1 < moment));
            if self.has_logits_in(block) {
                block.size = block.size.div_ceil(CHUNKS);
                // The job no longer gets the logits, so it cannot keep them.
                if let Some(&(start, _)) = backward.filter(|it| block.until.moment > it.1) {
                    block.free_by(Time::after(start, Slot::Return));
                }
            } else if let Some(&(start, _)) = backward.filter(|it| it.0 < moment)
                && block.extent == Extent::Weights
            {
                // The first chunk makes the head's gradient, and each later one adds to it.
                added.push(Block { kind: Kind::Temporaries, ..job.temporary_copy(block) });
                block.from = Time::after(start, Slot::Begin);
            }
        }
        schedule.extend(added);
    }
}
