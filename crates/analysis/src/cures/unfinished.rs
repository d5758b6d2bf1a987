//! Completes the schedule of a job that ran out of memory, as far as its trace allows.

use super::job::Job;
use super::schedule::{Block, Extent, Schedule, Slot, Time};
use crate::detect::causes::general;
use crate::detect::causes::scene::Scene;
use crate::detect::need;
use crate::index::kinds::Kind;
use crate::index::stack_roles::Phase;
use crate::index::total;

/// How much of the job a schedule covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Whole,
    /// The iteration that failed is taken to go on as an earlier one did.
    Extrapolated,
    /// Nothing shows what the job would have done next, so every peak is a lower bound.
    Partial,
}

/// The schedule that all cures start from.
pub fn complete<'a>(job: &Job<'a>) -> (Schedule<'a>, Coverage) {
    let mut schedule = job.blocks.clone();
    let Some((failure, last)) = job.index.fatal_failure().zip(job.blocks.last()) else {
        return (schedule, Coverage::Whole);
    };
    let scene = Scene::at_failure(job.index, failure);
    if let Some(request) = &scene.request {
        let extent = if request.kind.is_model_state() { Extent::Weights } else { last.extent };
        let (from, until) = (Time::after(scene.moment, Slot::Return), Time::NEVER);
        schedule.push(Block { from, until, size: request.lifetime.size, extent, ..*last });
    }
    let earlier = need::same_request_earlier(&scene).filter(|it| it.block.from > *job.span.start());
    let Some(earlier) = earlier else {
        add_state_to_come(job, &scene, &mut schedule);
        return (schedule, Coverage::Partial);
    };

    // The earlier iteration is made as large as the one that failed, and gets the state that it left.
    let start = job.index.iteration_start(earlier.block.from);
    for block in &mut schedule {
        let is_in_it = start < block.from.moment && block.from.moment <= scene.iteration_start;
        if is_in_it && block.kind == Kind::OptimizerState {
            block.from = Time::after(start, Slot::Return);
        } else if is_in_it && block.extent == Extent::Batch && block.until != Time::NEVER {
            block.scale(earlier.scale);
        }
    }
    (schedule, Coverage::Extrapolated)
}

/// Adds the first update, at which the activations are gone and the model's state is complete.
fn add_state_to_come<'a>(job: &Job<'a>, scene: &Scene<'_, '_>, schedule: &mut Schedule<'a>) {
    if job.index.trace.steps.count() > 0 {
        return;
    }
    let (state, update) = (general::model_state(scene), Time::after(scene.moment, Slot::Begin));
    for block in schedule.iter_mut().filter(|it| !it.kind.is_model_state()) {
        block.free_by(if block.extent == Extent::Fixed { Time::NEVER } else { update });
    }
    let weights = total(job.weights().map(|block| block.size)).max(1);
    for (kind, bytes) in
        [(Kind::Gradients, state.gradients), (Kind::OptimizerState, state.optimizer_state)]
    {
        let live = schedule.iter().filter(|it| it.kind == kind && it.until == Time::NEVER);
        let to_come = bytes.saturating_sub(total(live.map(|block| block.size)));
        schedule.extend(job.weights().map(|weight| {
            let mut block = Block { from: update, kind, phase: Phase::Optimizer, ..*weight };
            block.scale(to_come as f64 / weights as f64);
            block
        }));
    }
}
