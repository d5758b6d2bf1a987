//! Autocast to bfloat16, for a job that computes in float32.
//!
//! A trace does not say which tensor an operator reads, so each tensor's new dtype is judged by the
//! layer that made it and by the layer whose backward pass frees it. The result is a range.

use foldhash::HashMap;
use memgauge_trace::ModuleId;

use super::job::Job;
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::index::kinds::Kind;
use crate::index::lifetimes::BlockKey;
use crate::index::operations::Operation;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;
use crate::index::total;

#[derive(Debug, Clone)]
pub struct Autocast {
    pub site: Option<Site>,
}

/// What autocast does to a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Policy {
    /// Its inputs and its weights are cast to 16 bits.
    Casts,
    /// It computes in float32.
    Float32,
    /// It has the dtype of its inputs.
    Follows,
}

fn policy(job: &Job<'_>, block: &Block<'_>) -> Policy {
    let is_loss = job.index.roles.of(block.origin.stack).operation == Some(Operation::CrossEntropy);
    let Some(layer) = job.layer(block).filter(|_| !is_loss) else { return Policy::Float32 };
    let is = |names: &[&str]| names.iter().any(|name| layer.class.contains(name));
    match () {
        _ if is(&["Linear", "Conv", "MultiheadAttention"])
            && !layer.parameter_elements.is_empty() =>
        {
            Policy::Casts
        }
        _ if is(&["Norm", "Softmax", "Embedding", "Loss"]) && !is(&["BatchNorm"]) => {
            Policy::Float32
        }
        _ => Policy::Follows,
    }
}

fn is_float32(job: &Job<'_>, block: &Block<'_>) -> bool {
    job.shape(block).is_some_and(|shape| &*shape.dtype == "float32")
}

pub fn find(job: &Job<'_>) -> Option<Autocast> {
    let products = job.blocks.iter().filter(|block| {
        matches!(block.phase, Phase::Forward | Phase::Inference)
            && block.extent == Extent::Batch
            && job.shape(block).is_some()
            && policy(job, block) == Policy::Casts
    });
    let (wide, narrow): (Vec<&Block<'_>>, Vec<_>) =
        products.partition(|block| is_float32(job, block));
    let bytes = |blocks: &[&Block<'_>]| total(blocks.iter().map(|block| block.size));
    let site = job.line_to_change(&[]).or_else(|| job.call_site(wide.first()?));
    (bytes(&wide) / 10 > bytes(&narrow)).then_some(Autocast { site })
}

pub fn apply<'a>(job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
    let (casts, mut originals) = (casts_of_inputs(job), Vec::new());
    for block in schedule.iter_mut().filter(|block| block.extent == Extent::Batch) {
        let own = policy(job, block);
        let casts = casts.get(&block.origin.key()).copied().unwrap_or(1);
        let is_scratch = job.shape(block).is_none() && own == Policy::Casts;
        let halves = match (bound, own, reader(job, block).map(|it| policy(job, it))) {
            _ if !is_float32(job, block) && !is_scratch => 2,
            (Bound::Least, ..) => 1,
            // A short-lived tensor may have a cast beside it.
            (Bound::Most, _, None) => 2,
            // Each layer that reads a tensor in float32 saves a cast of its own.
            (_, Policy::Float32, Some(Policy::Casts)) if block.phase == Phase::Forward => {
                let until = job.end_if_unsaved(block, bound).min(block.until);
                originals.push(Block { until, ..*block });
                casts
            }
            (_, Policy::Float32, _) | (_, _, Some(Policy::Float32)) => 2,
            (Bound::Most, Policy::Follows, reader) if reader != Some(Policy::Casts) => 2,
            _ => 1,
        };
        block.size = (block.size / 2).saturating_mul(halves);
    }
    schedule.extend(originals.into_iter().chain(casts_of_weights(job)));
}

/// For a saved tensor, a block of the node that frees it.
fn reader<'a, 'b>(job: &'b Job<'a>, block: &Block<'_>) -> Option<&'b Block<'a>> {
    let last = job.between(block.from.moment, block.until.moment).last()?;
    (block.phase == Phase::Forward && last.phase == Phase::Backward).then_some(last)
}

/// How many layers with casts read each saved tensor. Each makes a gradient of the tensor's size
/// before the tensor is freed.
fn casts_of_inputs(job: &Job<'_>) -> HashMap<BlockKey, u64> {
    let data = job.blocks.iter().filter(|it| it.extent == Extent::Batch && is_float32(job, it));
    let events = data.filter_map(|block| match block.phase {
        Phase::Backward if policy(job, block) == Policy::Casts => Some((block.from, false, block)),
        _ => reader(job, block).map(|_| (block.until, true, block)),
    });
    let mut events: Vec<_> = events.collect();
    events.sort_by_key(|&(time, ..)| time);
    let (mut gradients, mut casts) = (HashMap::<u64, u64>::default(), HashMap::default());
    for (_, is_free, block) in events {
        match is_free {
            true => casts.extend(gradients.remove(&block.size).map(|it| (block.origin.key(), it))),
            false => *gradients.entry(block.size).or_default() += 1,
        }
    }
    casts
}

/// A cast lives until its layer's backward pass, or with none until the model returns.
fn casts_of_weights<'a>(job: &Job<'a>) -> Vec<Block<'a>> {
    let (mut casts, mut open) = (Vec::<Block<'a>>::new(), HashMap::<ModuleId, usize>::default());
    for block in job.blocks.iter().filter(|block| policy(job, block) == Policy::Casts) {
        let Some((module, layer)) = job.index.module_of(block.origin).zip(job.layer(block)) else {
            continue;
        };
        let moment = block.from.moment;
        let live = open.get(&module).filter(|&&row| casts[row].until.moment >= moment);
        match (block.phase, live) {
            (Phase::Backward, Some(&row)) => casts[row].free_by(job.temporary_copy(block).until),
            (Phase::Forward | Phase::Inference, None) => {
                let end = match block.phase {
                    Phase::Forward => job.pass_at(moment).map(|pass| pass.end),
                    phase => job.index.phases.next(phase, moment).map(|span| span.last),
                };
                open.insert(module, casts.len());
                casts.push(Block {
                    from: Time::after(moment - 1, Slot::Begin),
                    until: end.map_or(Time::NEVER, |end| Time::after(end, Slot::Return)),
                    size: total(layer.parameter_elements.iter().copied()).saturating_mul(2),
                    kind: Kind::Activations,
                    extent: Extent::Weights,
                    ..*block
                });
            }
            _ => {}
        }
    }
    casts
}
