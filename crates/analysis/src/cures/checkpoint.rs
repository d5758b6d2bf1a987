//! Activation checkpointing. A layer keeps only its input, and runs again when its backward pass begins.

use foldhash::HashSet;
use memgauge_trace::ModuleId;

use super::job::Job;
use super::layer_groups::{Group, GroupName, Visit, saved_by};
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::detect::causes::graphs::Graph;
use crate::detect::causes::{Cause, Problem};
use crate::index::kinds::Kind;
use crate::index::operations::Operation;
use crate::index::stack_roles::Phase;
use crate::index::total;

/// The first `count` layers of a group. They are the last to run again, so they save the most.
#[derive(Debug, Clone, Copy)]
pub struct Checkpoint<'a> {
    pub group: &'a Group,
    pub count: usize,
}

/// For each group that has no checkpoints yet, every number of layers that can have them.
pub fn options<'a>(job: &Job<'_>, groups: &'a [Group]) -> Vec<Vec<Checkpoint<'a>>> {
    let is_in_use = |group: &&Group| {
        let mut blocks = group.visits.iter().flat_map(|it| job.between(it.start, it.end));
        blocks.any(|block| job.index.roles.of(block.origin.stack).is_checkpointed)
    };
    let of_group = |group: &'a Group| {
        let all = group.layers.len();
        let counts = match group.name {
            GroupName::Segments { .. } => all - 1..all,
            _ if idle(job).is_some() => all..all + 1,
            _ => 1..all + 1,
        };
        counts.map(|count| Checkpoint { group, count }).collect()
    };
    groups.iter().filter(|group| !is_in_use(group)).map(of_group).collect()
}

/// The cause, if the job has switched checkpointing on and that has no effect.
pub fn idle<'a>(job: &'a Job<'_>) -> Option<&'a Cause> {
    let mut causes = job.claims.iter().map(|claim| &claim.cause);
    causes.find(|cause| matches!(cause.problem, Problem::Graph(Graph::IdleCheckpointing { .. })))
}

/// Whether the trace shows too little of the layers for an exact figure. A compiler decides anew
/// what to save.
pub fn is_rough(job: &Job<'_>, group: &Group) -> bool {
    group.name == GroupName::Unnamed || job.runs_code_in("torch/_functorch/")
}

/// Whether these are the layers that the switch of Transformers checkpoints. Their base class wraps
/// either their call or their `forward`.
pub fn has_switch(job: &Job<'_>, group: &Group) -> bool {
    let trace = job.index.trace;
    let wrapped_path = |block: &Block<'_>| {
        let frames: Vec<_> = trace.stacks.frames(block.origin.stack).collect();
        let at =
            frames.iter().position(|it| it.file.ends_with("transformers/modeling_layers.py"))?;
        let inner = frames[..at].iter().filter(|frame| frame.name == "_call_impl").count();
        let inner = inner.checked_sub(usize::from(frames[at].name == "__call__"))?;
        let layer = trace.contexts.get(block.origin.details.context).layer;
        Some(&job.index.layers.get(&trace.contexts.modules(layer).nth(inner)?)?.path)
    };
    group.visits.first().is_some_and(|visit| {
        let path = job.between(visit.start, visit.end).iter().find_map(wrapped_path);
        path.is_some_and(|path| group.layers[visit.layer].contains(path))
    })
}

impl Checkpoint<'_> {
    pub fn apply<'a>(self, job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
        let visits = &self.group.visits;
        let mut rows = vec![Vec::new(); visits.len()];
        for (row, block) in schedule.iter().enumerate() {
            let at = visits.partition_point(|visit| Time::at(visit.end) < block.from);
            let is_within = |it: &Visit| Time::after(it.start, Slot::Begin) <= block.from;
            if visits.get(at).is_some_and(is_within) && !block.kind.is_model_state() {
                rows[at].push(row);
            }
        }
        let trained: HashSet<_> =
            job.of_kind(Kind::Gradients).filter_map(|it| job.index.module_of(it.origin)).collect();
        let of_second_pass = if is_rough(job, self.group) { bound } else { Bound::Likely };

        let mut inputs = Vec::new();
        for (at, (visit, rows)) in visits.iter().zip(&rows).enumerate() {
            let outputs = outputs(job, schedule, visit, rows);
            if visit.layer < self.count {
                if of_second_pass != Bound::Least {
                    recompute(schedule, visit, rows, &outputs, of_second_pass);
                }
                drop_saved(job, schedule, visit, rows, &outputs, &trained, bound);
                if at == 0 || visits[at - 1].end != visit.start {
                    inputs = Vec::from_iter(first_input(job, schedule, visit));
                }
                let end =
                    visit.backward.map_or(Time::NEVER, |(_, end)| Time::after(end, Slot::Return));
                inputs.iter().for_each(|&row| schedule[row].until = schedule[row].until.max(end));
            }
            inputs = outputs;
        }
    }
}

fn is_activation(job: &Job<'_>, block: &Block<'_>) -> bool {
    block.extent == Extent::Batch
        && job.index.roles.of(block.origin.stack).operation != Some(Operation::FillsCache)
        && job.shape(block).is_none_or(|it| it.sizes.len() > 1 && it.dtype.contains("float"))
}

/// What a layer returns. That is freed before the layer's own backward pass begins. If the layer has
/// saved its output as well, as a final ReLU does, the output is the first thing to be freed after that.
fn outputs(job: &Job<'_>, schedule: &Schedule<'_>, visit: &Visit, rows: &[usize]) -> Vec<usize> {
    let mut live = rows.to_vec();
    live.retain(|&row| {
        schedule[row].until.moment > visit.end && is_activation(job, &schedule[row])
    });
    let Some((start, _)) = visit.backward else {
        return Vec::from_iter(live.into_iter().max_by_key(|&row| schedule[row].from));
    };
    let first = live.iter().copied().min_by_key(|&row| schedule[row].until);
    live.retain(|&row| schedule[row].until.moment <= start || Some(row) == first);
    live
}

/// The input of a layer that does not follow another of its group.
fn first_input(job: &Job<'_>, schedule: &Schedule<'_>, visit: &Visit) -> Option<usize> {
    let since = job.pass_at(visit.start).map_or(0, |pass| pass.forward);
    let is_input = |block: &&Block<'_>| {
        block.phase == Phase::Forward
            && block.until.moment > visit.start
            && is_activation(job, block)
    };
    // Masks and positions are made after the input, but are smaller than what the layer saves.
    let least = saved_by(job, visit).filter(|it| is_activation(job, it)).last()?.size / 2;
    let mut earlier = job.between(since, visit.start).iter().filter(is_input);
    let input = earlier.rfind(|block| block.size >= least)?;
    // Cures add blocks at the end, so the recorded ones are still in their rows.
    let row = job.blocks.partition_point(|block| block.from < input.from);
    (row < schedule.len()).then_some(row)
}

/// Adds the second forward pass. It stops after the last tensor that the backward pass needs.
fn recompute(
    schedule: &mut Schedule<'_>,
    visit: &Visit,
    rows: &[usize],
    outputs: &[usize],
    bound: Bound,
) {
    let Some((start, end)) = visit.backward else { return };
    let blocks = || rows.iter().map(|&row| schedule[row]);
    let is_saved = |block: &Block<'_>| block.until.moment > start && block.extent != Extent::Fixed;
    let is_needed = |&&row: &&usize| {
        is_saved(&schedule[row]) && !(outputs.contains(&row) && schedule[row].until.moment > end)
    };
    let Some(stop) = rows.iter().filter(is_needed).map(|&row| schedule[row].from).max() else {
        return;
    };
    let mut times: Vec<_> = blocks().flat_map(|it| [it.from, it.until]).collect();
    times.retain(|&time| time <= stop);
    times.sort_unstable();
    let again =
        |time| Time::after(start, Slot::Begin).later_by(times.partition_point(|&it| it < time));
    let last = Time::after(end, Slot::Return);
    let copies = blocks().filter(|block| block.from <= stop).map(|block| {
        let until = match bound {
            Bound::Most if is_saved(&block) => last,
            _ if is_saved(&block) => block.until.min(last),
            _ => again(block.until),
        };
        let size = if bound == Bound::Most { block.size.saturating_mul(2) } else { block.size };
        Block { from: again(block.from), until, size, phase: Phase::Backward, ..block }
    });
    schedule.extend(copies.collect::<Vec<_>>());
}

/// Frees what the first forward pass had saved.
fn drop_saved(
    job: &Job<'_>,
    schedule: &mut Schedule<'_>,
    visit: &Visit,
    rows: &[usize],
    outputs: &[usize],
    trained: &HashSet<ModuleId>,
    bound: Bound,
) {
    let pass = visit.backward.and_then(|(start, _)| job.pass_at(start + 1));
    for &row in rows {
        let block = &mut schedule[row];
        let is_cache =
            job.index.roles.of(block.origin.stack).operation == Some(Operation::FillsCache);
        let is_kept_by_job = pass.is_some_and(|pass| block.until.moment > pass.end) && !is_cache;
        let is_trained = job.index.module_of(block.origin).is_some_and(|it| trained.contains(&it));
        let is_saved_by_layer = visit.backward.is_some_and(|(start, _)| block.until.moment > start);
        let moment = match block.extent {
            _ if is_kept_by_job => None,
            Extent::Fixed => None,
            // Autocast keeps its casts of trainable weights until the forward pass ends.
            Extent::Weights if is_trained || trained.is_empty() => pass.map(|pass| pass.backward),
            // An output that the layer itself has saved may be of no use to whatever reads it.
            _ if outputs.contains(&row) && (bound != Bound::Least || !is_saved_by_layer) => {
                visit.backward.map(|(start, _)| start)
            }
            _ if block.until.moment <= visit.end => None,
            _ => Some(job.end_if_unsaved(block, bound).moment.min(visit.end)),
        };
        moment.inspect(|&moment| block.free_by(Time::after(moment, Slot::Return)));
    }
}

/// The share of the job's forward passes that runs twice, judged by the bytes that it allocates.
pub fn repeated_share(job: &Job<'_>, checkpoint: Checkpoint<'_>) -> f64 {
    let bytes = |blocks: &[Block<'_>]| {
        let forward = blocks.iter().filter(|it| it.phase == Phase::Forward);
        total(forward.filter(|it| it.extent == Extent::Batch).map(|block| block.size))
    };
    let visits = checkpoint.group.visits.iter().filter(|it| it.layer < checkpoint.count);
    let repeated = total(visits.map(|visit| bytes(job.between(visit.start, visit.end))));
    repeated as f64 / bytes(&job.blocks).max(1) as f64
}
