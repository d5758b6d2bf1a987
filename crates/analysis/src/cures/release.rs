//! Frees what the job holds past its last use.

use foldhash::{HashMap, HashSet};
use memgauge_trace::{Lane, LayerId};

use super::chunk_loss::ChunkLoss;
use super::job::Job;
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::detect::Detector;
use crate::detect::causes::held::Held;
use crate::detect::causes::kept::Kept;
use crate::detect::causes::scene::Claim;
use crate::detect::causes::{Cause, Problem};
use crate::index::kinds::Kind;
use crate::index::lifetimes::BlockKey;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;

#[derive(Debug, Clone)]
pub struct Release {
    pub what: Released,
    pub site: Option<Site>,
    /// The new last moment of each block that changes.
    ends: HashMap<BlockKey, u64>,
    /// The earlier ends of those that the backward pass may or may not need.
    earliest_ends: HashMap<BlockKey, u64>,
}

#[derive(Debug, Clone)]
pub enum Released {
    /// The outputs of a step, with the path of the variable that keeps them.
    Outputs(Option<String>),
    /// Gradients that are set to `None` only after the next forward pass, or never.
    Gradients,
    /// The memory that a report blames on this cause.
    Cause(Box<Cause>),
}

pub fn find(job: &Job<'_>, loss: Option<&ChunkLoss>) -> Vec<Release> {
    let mut all: Vec<_> = [outputs(job, loss), gradients(job)].into_iter().flatten().collect();
    all.extend(of_causes(job));
    all.retain(|release| !release.ends.is_empty());
    all
}

impl Release {
    fn new(what: Released, site: Option<Site>, ends: HashMap<BlockKey, u64>) -> Self {
        Self { what, site, ends, earliest_ends: HashMap::default() }
    }

    pub fn apply(&self, schedule: &mut Schedule<'_>, bound: Bound) {
        for block in schedule {
            let key = block.origin.key();
            let earliest = self.earliest_ends.get(&key).filter(|_| bound == Bound::Least);
            let Some(&end) = earliest.or(self.ends.get(&key)) else { continue };
            block.until = Time::after(end.max(block.from.moment), Slot::Return);
            if let Released::Gradients = self.what {
                (block.kind, block.extent) = (Kind::Gradients, Extent::Weights);
            }
        }
    }
}

/// What the next backward pass needs, such as a recurrent state, is freed only within that pass.
fn outputs(job: &Job<'_>, loss: Option<&ChunkLoss>) -> Option<Release> {
    let mut earliest_ends = HashMap::default();
    let (index, mut ends, mut largest) = (job.index, HashMap::default(), Vec::new());
    for (row, pass) in job.passes.iter().enumerate() {
        let next = job.passes.get(row + 1);
        let outputs = job.between(pass.forward, pass.backward).iter().filter(|block| {
            let context = index.trace.contexts.get(block.origin.details.context);
            let is_from_model = context.layer != LayerId::default() || index.layers.is_empty();
            (block.phase, block.extent) == (Phase::Forward, Extent::Batch)
                && (is_from_model || context.builds_graph)
                && block.until.moment > pass.end
                && next.is_none_or(|next| block.until.moment <= next.backward)
        });
        let outputs: Vec<_> = outputs.collect();
        for block in &outputs {
            // Cross-entropy saves a result of its own, and not the logits.
            let is_unused = loss.is_some_and(|loss| loss.has_logits_in(block));
            ends.insert(block.origin.key(), if is_unused { pass.backward } else { pass.end });
            earliest_ends.insert(block.origin.key(), pass.backward);
        }
        largest.extend(outputs.into_iter().max_by_key(|block| block.size));
    }
    let keeper = |it: &&Block<'_>| index.notes.keeper(it.origin, it.origin.from, u64::MAX);
    let variable = largest.iter().rev().find_map(keeper).map(|keeper| keeper.path.clone());
    let block = largest.last()?;
    let site = job.call_site(block).or_else(|| job.site(block));
    Some(Release { what: Released::Outputs(variable), site, ends, earliest_ends })
}

fn gradients(job: &Job<'_>) -> Option<Release> {
    let (index, steps) = (job.index, &job.index.steps);
    // Without an optimizer to go by, the inferred steps may be the micro-batches of one.
    if steps.inferred && index.phases.next(Phase::Optimizer, 0).is_none() {
        return None;
    }
    let step_end = |moment| steps.ends.get(steps.before(moment)).map(|end| end.moment);
    let key =
        |it: &Block<'_>, step: usize| (it.origin.stack, it.origin.details.context, it.size, step);
    let backward = job.blocks.iter().filter(|it| it.phase == Phase::Backward);
    let mut temporaries = HashMap::<_, Vec<_>>::default();
    for block in backward.clone().filter(|it| steps.survived(it.origin) == 0) {
        temporaries.entry(key(block, steps.before(block.from.moment))).or_default().push(block);
    }

    let mut ends = HashMap::default();
    // A CUDA graph writes its gradients to fixed addresses.
    for block in
        backward.filter(|it| it.kind == Kind::Gradients && it.lane.pool == Lane::default().pool)
    {
        let Some(end) = step_end(block.from.moment) else { continue };
        let next = [Phase::Forward, Phase::Inference].map(|it| index.phases.next(it, end + 1));
        if !next.iter().flatten().any(|span| span.first < block.until.moment) {
            continue;
        }
        ends.insert(block.origin.key(), end);
        // Each later step added to this gradient, and would now keep its own.
        let passes =
            job.passes.iter().filter(|it| end < it.backward && it.end < block.until.moment);
        let mut later: Vec<_> = passes.map(|pass| steps.before(pass.backward + 1)).collect();
        later.dedup();
        for step in later {
            let own = temporaries.get_mut(&key(block, step)).and_then(|same| {
                // The gradient of an activation may have the same size.
                let row = same.iter().position(|it| it.kind == Kind::Gradients).unwrap_or(0);
                (row < same.len()).then(|| same.remove(row))
            });
            ends.extend(
                own.map(|it| {
                    (it.origin.key(), step_end(it.from.moment).unwrap_or(*job.span.end()))
                }),
            );
        }
    }
    let site = job.index.sites.find_line(None, |code| code.contains("zero_grad("));
    Some(Release::new(Released::Gradients, site, ends))
}

/// The causes of a report whose cure is to let go of something.
fn of_causes(job: &Job<'_>) -> Vec<Release> {
    let index = job.index;
    let claims = job.claims.iter().filter_map(|Claim { cause, blocks }| {
        let keys: HashSet<_> = blocks.iter().collect();
        let claimed = || job.blocks.iter().filter(|block| keys.contains(&block.origin.key()));
        let next_span = |block: &Block<'_>| {
            let spans = &index.phases.all;
            let next = spans.get(spans.partition_point(|span| span.first <= block.origin.from));
            next.map(|span| span.first - 1)
        };
        let ends: HashMap<_, _> = match &cause.problem {
            Problem::Held(Held::LoadedCheckpoint) => {
                claimed().filter_map(|it| Some((it.origin.key(), next_span(it)?))).collect()
            }
            Problem::Kept(Kept::PreviousOutputs) => return None,
            Problem::Kept(_) | Problem::Held(_) => {
                // A model is of use until the next is built.
                let builds = |it: &&Block<'_>| index.roles.of(it.origin.stack).builds_model;
                let successor = |block: &Block<'_>| {
                    let later = job.between(next_span(block)?, u64::MAX);
                    Some(later.iter().find(builds)?.from.moment - 1)
                };
                // The same lines go on keeping blocks after the peak.
                let stacks: HashSet<_> = claimed().map(|block| block.origin.stack).collect();
                let alike = job.blocks.iter().filter(|it| stacks.contains(&it.origin.stack));
                let ends = alike.filter_map(|block| {
                    let end = match block.kind.is_model_state() || builds(&block) {
                        true if keys.contains(&block.origin.key()) => successor(block),
                        true => None,
                        false => iteration_end(job, block),
                    };
                    Some((block.origin.key(), end.filter(|&end| block.until.moment > end)?))
                });
                ends.collect()
            }
            _ => return None,
        };
        let site = cause.site().cloned();
        Some(Release::new(Released::Cause(cause.clone().into()), site, ends))
    });
    claims.collect()
}

/// The last moment of the iteration that allocated a block.
fn iteration_end(job: &Job<'_>, block: &Block<'_>) -> Option<u64> {
    let (index, moment) = (job.index, block.origin.from);
    let next_call = index.calls.next_start(moment);
    let step_end = index.steps.ends.get(index.steps.before(moment)).map(|end| end.moment);
    let pass_end = job.pass_at(moment).filter(|pass| pass.forward < moment).map(|pass| pass.end);
    match block.phase {
        Phase::Forward | Phase::Backward => pass_end.or(next_call).or(step_end),
        _ => next_call.into_iter().chain(step_end).min(),
    }
}
