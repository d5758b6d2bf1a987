//! Finds the repeated layers of a model, and each time that one of them runs forward and backward.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use memgauge_trace::{FrameId, FrameKind, Interner, LayerId, StackId};

use super::job::Job;
use super::schedule::{Block, Extent};
use crate::index::layers::{self, Layer};
use crate::index::site::Site;
use crate::index::stack_roles::Phase;
use crate::index::total;

/// Only the groups with the most activations are tried.
const MAX_GROUPS: usize = 4;

/// A flat `Sequential` needs this many layers for its segments to save anything.
const MIN_FLAT_LAYERS: usize = 6;

/// Layers that are alike, of which none is inside another.
#[derive(Debug)]
pub struct Group {
    pub name: GroupName,
    /// The paths of the modules in each layer, in the order in which the layers first run.
    pub layers: Vec<Vec<String>>,
    pub visits: Vec<Visit>,
    /// The line that calls the layers.
    pub site: Option<Site>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GroupName {
    /// The instances of a class, with their paths. An index is written as `*`.
    Class { class: String, patterns: Interner<String> },
    /// The layers of the `Sequential` at this path, cut into segments.
    Segments { path: String, count: usize },
    /// A snapshot knows only that one line calls some `forward` again and again.
    Unnamed,
}

/// One forward pass of a layer. Its blocks are allocated after `start`, up to `end`.
#[derive(Debug, Clone, Copy)]
pub struct Visit {
    /// The layer's row in its group.
    pub layer: usize,
    pub start: u64,
    pub end: u64,
    /// The same two moments for its backward pass, if the trace has that.
    pub backward: Option<(u64, u64)>,
}

/// For each group, which of its layers a block is in.
type Membership = Vec<(usize, usize)>;

/// The groups, with the one that saves most for the backward pass first.
pub fn find(job: &Job<'_>) -> Vec<Group> {
    let is_named = !job.index.layers.is_empty();
    let mut groups = if is_named { by_modules(job) } else { by_stacks(job) };
    groups.retain(|group| group.layers.len() >= 2);
    groups.sort_by_cached_key(|group| {
        let saved = group.visits.iter().flat_map(|visit| saved_by(job, visit));
        Reverse(total(saved.map(|block| block.size)))
    });
    groups.truncate(MAX_GROUPS);
    for group in &mut groups {
        group.site = group
            .visits
            .first()
            .and_then(|visit| calling_site(job, visit, &group.layers[visit.layer]));
    }
    groups
}

/// The activations that are still live when a visit ends.
pub fn saved_by<'a, 'b>(job: &'b Job<'a>, visit: &Visit) -> impl Iterator<Item = &'b Block<'a>> {
    let (blocks, end) = (job.between(visit.start, visit.end).iter(), visit.end);
    blocks.filter(move |block| block.extent == Extent::Batch && block.until.moment > end)
}

fn by_modules(job: &Job<'_>) -> Vec<Group> {
    let (trace, layers) = (job.index.trace, &job.index.layers);
    let parent = |layer: &Layer| layer.path.rsplit_once('.').map_or("", |it| it.0).to_owned();
    let position = |layer: &Layer| layer.path.rsplit('.').next()?.parse::<usize>().ok();
    // A list of modules is never called, so a module may be known only by its descendants.
    let ancestors = layers.values().flat_map(|layer| {
        layer.path.match_indices('.').map(|(at, _)| (&layer.model, &layer.path[..at]))
    });
    let containers: HashSet<_> = ancestors.collect();
    let is_container = |layer: &Layer| containers.contains(&(&layer.model, &*layer.path));
    // The length of each list of modules, and whether any of them has modules of its own.
    let mut lists = HashMap::<_, (usize, bool)>::default();
    for (layer, position) in layers.values().filter_map(|it| Some((it, position(it)?))) {
        let (length, has_containers) = lists.entry((&layer.model, parent(layer))).or_default();
        *length = position.saturating_add(1).max(*length);
        *has_containers |= is_container(layer);
    }

    let (mut keys, mut units) = (Interner::default(), Interner::default());
    let mut places = HashMap::default();
    let mut ordered: Vec<_> = layers.iter().filter(|(_, it)| !it.path.is_empty()).collect();
    ordered.sort_by_key(|&(id, _)| id);
    for (&id, layer) in ordered {
        let list = lists.get(&(&layer.model, parent(layer))).zip(position(layer));
        let (key, unit) = match list {
            _ if is_container(layer) => {
                // Two modules of one class are alike only if they have the same part in their parents.
                let name = layer.path.rsplit('.').next().filter(|_| position(layer).is_none());
                let key = (&layer.model, &*layer.class, name.unwrap_or_default().to_owned());
                ((key, layer.path.split('.').count(), 0), (&layer.model, layer.path.clone(), 0))
            }
            Some((&(length @ MIN_FLAT_LAYERS.., false), position)) => {
                // As in `checkpoint_sequential`, the last segment takes the remainder.
                let count = length.isqrt();
                let segment = (position / (length / count)).min(count - 1);
                (
                    ((&layer.model, "", parent(layer)), 0, count),
                    (&layer.model, parent(layer), segment + 1),
                )
            }
            _ => continue,
        };
        places.insert(id, (keys.insert_full(key).0, units.insert_full(unit).0));
    }

    let mut known = HashMap::<LayerId, Membership>::default();
    let runs = runs(job, keys.len(), |block| {
        let context = trace.contexts.get(block.origin.details.context);
        let layer =
            if block.phase == Phase::Backward { context.forward_layer } else { context.layer };
        let modules = || trace.contexts.modules(layer).filter_map(|it| places.get(&it).copied());
        (layer != LayerId::default())
            .then(|| known.entry(layer).or_insert_with(|| modules().collect()).clone())
    });
    let groups = keys.iter().zip(runs).map(|(((_, class, name), _, segments), runs)| {
        let mut rows = Interner::default();
        let visits = visits(job, &runs, |run| rows.insert_full(run.unit).0);
        let paths_of = |unit: &usize| {
            let modules = places.iter().filter(|(_, place)| place.1 == *unit);
            let mut paths: Vec<_> = modules.map(|(id, _)| &layers[id]).collect();
            paths.sort_by_key(|layer| position(layer));
            Vec::from_iter(paths.into_iter().map(|layer| layer.path.clone()))
        };
        let layers: Vec<_> = rows.iter().map(paths_of).collect();
        let name = match *segments {
            0 => GroupName::Class {
                class: (*class).to_owned(),
                patterns: layers.iter().flatten().map(|it| layers::pattern(it)).collect(),
            },
            count => GroupName::Segments { path: name.clone(), count },
        };
        Group { name, layers, visits, site: None }
    });
    groups.collect()
}

/// A group is the code that leads to a `forward`, and its layers are counted anew in each pass.
fn by_stacks(job: &Job<'_>) -> Vec<Group> {
    let stacks = &job.index.trace.stacks;
    let (mut callers, mut known) = (Interner::<Vec<FrameId>>::default(), HashMap::default());
    let mut membership = |stack: StackId| -> Membership {
        let python = stacks.walk(stack).filter(|&it| stacks.frame(it).kind == FrameKind::Python);
        let frames: Vec<_> = python.collect();
        let forwards = (0..frames.len()).filter(|&at| stacks.frame(frames[at]).name == "forward");
        // The innermost `forward` is that of a single operator, unless it is the user's own.
        let is_torch = |at: &usize| stacks.frame(frames[*at]).file.contains("torch/nn/modules/");
        let outer = forwards.filter(|at| !is_torch(at));
        outer.map(|at| (callers.insert_full(frames[at + 1..].to_vec()).0, 0)).collect()
    };
    let forward = job.blocks.iter().filter(|block| block.phase == Phase::Forward);
    for stack in forward.map(|block| block.origin.stack) {
        known.entry(stack).or_insert_with(|| membership(stack));
    }
    let runs = runs(job, callers.len(), |block| {
        known.get(&block.origin.stack).filter(|_| block.phase == Phase::Forward).cloned()
    });
    let groups = runs.into_iter().map(|runs| {
        let mut counts = BTreeMap::<_, usize>::new();
        let visits = visits(job, &runs, |run| {
            let count = counts.entry(job.pass_at(run.last).map(|pass| pass.end)).or_default();
            std::mem::replace(count, *count + 1)
        });
        let layers = vec![Vec::new(); counts.into_values().max().unwrap_or(0)];
        Group { name: GroupName::Unnamed, layers, visits, site: None }
    });
    groups.collect()
}

/// Consecutive allocations in one layer, from the moment `first` to the moment `last`.
#[derive(Debug, Clone, Copy)]
struct Run {
    unit: usize,
    is_backward: bool,
    first: u64,
    last: u64,
}

/// The runs of each group. A block with no membership, such as a bucket, does not end a run.
fn runs(
    job: &Job<'_>,
    groups: usize,
    mut membership: impl FnMut(&Block<'_>) -> Option<Membership>,
) -> Vec<Vec<Run>> {
    let place = |block: &Block<'_>| (block.origin.stack, block.origin.details.context);
    let mut runs = vec![Vec::<Run>::new(); groups];
    let mut previous: Option<&Block<'_>> = None;
    for block in job.blocks.iter().filter(|it| matches!(it.phase, Phase::Forward | Phase::Backward))
    {
        let Some(members) = membership(block) else { continue };
        let (moment, is_backward) = (block.from.moment, block.phase == Phase::Backward);
        for (group, unit) in members {
            let open = runs[group].last_mut().filter(|run| {
                (run.unit, run.is_backward) == (unit, is_backward)
                    && Some(run.last) == previous.map(|it| it.from.moment)
            });
            // A layer that comes back to its first line has been called again.
            let starts_again = |run: &&mut Run| {
                let first = job.between(run.first - 1, run.first).first().map(place);
                !is_backward && first == Some(place(block)) && first != previous.map(place)
            };
            match open.filter(|run| !starts_again(run)) {
                Some(run) => run.last = moment,
                None => runs[group].push(Run { unit, is_backward, first: moment, last: moment }),
            }
        }
        previous = Some(block);
    }
    runs
}

/// Pairs each forward run with the part of a backward pass that frees what it has saved.
fn visits(job: &Job<'_>, runs: &[Run], mut layer_of: impl FnMut(&Run) -> usize) -> Vec<Visit> {
    let mut backward = HashMap::<usize, Vec<&Run>>::default();
    for run in runs.iter().filter(|run| run.is_backward) {
        backward.entry(run.unit).or_default().push(run);
    }
    let visits = runs.iter().filter(|run| !run.is_backward).map(|run| {
        let (start, end) = (run.first - 1, job.before_next_block(run.last));
        let mut visit = Visit { layer: layer_of(run), start, end, backward: None };
        let in_backward = |&at: &u64| job.pass_at(at).is_some_and(|pass| at > pass.backward);
        let frees = saved_by(job, &visit).map(|block| block.until.moment).filter(in_backward);
        let mut frees: Vec<_> = frees.collect();
        frees.sort_unstable();
        if let (Some(&middle), Some(&last)) = (frees.get(frees.len() / 2), frees.last()) {
            visit.backward = match backward.get(&run.unit) {
                Some(runs) => runs[..runs.partition_point(|it| it.first <= middle)]
                    .last()
                    .filter(|it| it.first > end)
                    .map(|it| (it.first - 1, job.before_next_block(it.last))),
                // The node that first needs a saved tensor allocates just before it frees that.
                None => job.between(end, frees[0]).last().map(|it| (it.from.moment - 1, last)),
            };
        }
        visit
    });
    visits.collect()
}

/// The line that all of a visit's stacks go through, and that the user would recognise best.
fn calling_site(job: &Job<'_>, visit: &Visit, paths: &[String]) -> Option<Site> {
    let (stacks, sites) = (&job.index.trace.stacks, job.index.sites);
    let outermost_first = |block: &Block<'_>| {
        let mut frames: Vec<_> = stacks.walk(block.origin.stack).collect();
        frames.reverse();
        frames
    };
    let blocks = job.between(visit.start, visit.end).iter().filter(|it| it.phase == Phase::Forward);
    // A layer with one line has that on all of its stacks too, so the frames inside its call are cut off.
    let outer_calls = blocks.clone().find_map(|block| {
        let contexts = &job.index.trace.contexts;
        let modules: Vec<_> =
            contexts.modules(contexts.get(block.origin.details.context).layer).collect();
        let is_layer =
            |module| job.index.layers.get(module).is_some_and(|it| paths.contains(&it.path));
        modules.iter().rev().position(is_layer)
    });
    let mut shared = blocks.map(outermost_first).reduce(|mut shared, frames| {
        shared.truncate(shared.iter().zip(&frames).take_while(|(a, b)| a == b).count());
        shared
    })?;
    let mut calls = (0..shared.len()).filter(|&at| stacks.frame(shared[at]).name == "_call_impl");
    let own_call = outer_calls.and_then(|count| calls.nth(count));
    shared.truncate(own_call.unwrap_or(usize::MAX));
    shared.into_iter().max_by_key(|&frame| sites.owner(frame)).map(|frame| sites.describe(frame))
}
