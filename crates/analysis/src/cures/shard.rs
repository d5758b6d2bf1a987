//! Sharding of the weights, the gradients and the optimizer's state, as FSDP2 does it.
//!
//! Each repeated layer is a unit, and the remaining weights are the root's. A unit is gathered while it
//! runs, and the root from the start of the forward pass to the end of the backward pass.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use memgauge_trace::{Lane, fact};
use memgauge_units::nccl::{self, GroupUse};

use super::job::{Job, Pass};
use super::layer_groups::{Group, GroupName, Visit};
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::index::kinds::Kind;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;
use crate::index::total;

/// The number of ranks to suggest to a job that has one: the GPUs of a usual machine.
pub const USUAL_RANKS: u32 = 8;
const MAX_RANKS: u32 = 256;

/// FSDP gathers and reduces on streams of its own, whose cache the model cannot use.
const GATHER_LANE: Lane = Lane { stream: u64::MAX, pool: (0, 0) };
const REDUCE_LANE: Lane = Lane { stream: u64::MAX - 1, pool: (0, 0) };

#[derive(Debug, Clone)]
pub struct Shard<'a> {
    pub ranks: u32,
    /// The number of ranks that the job has.
    pub recorded_ranks: u32,
    pub units: Option<&'a Group>,
    pub site: Option<Site>,
}

/// For each choice of units, the numbers of ranks from the job's own upwards.
pub fn options<'a>(job: &Job<'_>, groups: &'a [Group]) -> Vec<Vec<Shard<'a>>> {
    let trace = job.index.trace;
    let has_optimizer = trace.training_setup().is_some_and(|it| !it.parameter_groups.is_empty());
    let trains = has_optimizer || !job.passes.is_empty();
    let can_shard = trains && job.index.device().has_caching_allocator() && !job.index.is_sharded();
    let Some(weight) = job.weights().max_by_key(|it| it.size).filter(|_| can_shard) else {
        return Vec::new();
    };
    let recorded_ranks = trace.rank.and_then(|rank| rank.world_size).unwrap_or(1).max(1);
    let line = job.line_to_change(&["DistributedDataParallel(", "DDP("]);
    let site = line.or_else(|| job.site(weight));
    let doubled = std::iter::successors(Some(recorded_ranks.max(2)), |&ranks| {
        (ranks <= MAX_RANKS / 2).then(|| ranks * 2)
    });
    let with_units = |units| {
        doubled
            .clone()
            .map(|ranks| Shard { ranks, recorded_ranks, units, site: site.clone() })
            .collect()
    };
    let modules = groups.iter().filter(|it| !matches!(it.name, GroupName::Segments { .. }));
    modules.map(Some).chain([None]).map(with_units).collect()
}

impl Shard<'_> {
    /// What NCCL takes on each GPU, if the job did not use it before.
    pub fn added_overhead(&self, job: &Job<'_>) -> u64 {
        let properties = job.index.trace.fact(Some(job.index.device()), fact::PROPERTIES);
        let mut numbers =
            properties.unwrap_or_default().split(' ').filter_map(|it| it.parse().ok());
        let capability = numbers.next().zip(numbers.next()).unwrap_or((9, 0));
        let group = GroupUse { size: self.ranks, has_collectives: true, peers: 0 };
        if self.recorded_ranks > 1 { 0 } else { nccl::bytes(capability, &[group]) }
    }

    pub fn apply<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
        let visits = self.units.map_or(&[][..], |group| &group.visits);
        let mut backward: Vec<_> =
            visits.iter().filter_map(|it| Some((it.backward?, it))).collect();
        backward.sort_by_key(|&(span, _)| span);
        let (weights, root) = self.unit_bytes(job);
        let Some(&weight) = job.weights().next() else { return };
        let mut added = Buffers { blocks: Vec::new(), like: weight };

        // The whole gradients of each unit, and of the root, by the moment at which they are reduced.
        let mut reduced = BTreeMap::<(u64, bool), u64>::new();
        let extra = extra_gradients(job, schedule);
        let sharded = schedule.iter_mut().enumerate().filter(|(row, _)| !extra.contains(row));
        for block in sharded.map(|(_, block)| block).filter(|it| it.extent == Extent::Weights) {
            let moment = block.from.moment;
            let unit = backward.get(backward.partition_point(|it| it.0.1 < moment));
            let unit = unit.filter(|it| it.0.0 < moment).map(|it| (it.0.1, false));
            let reduction = unit.or(job.pass_at(moment).map(|pass| (pass.end, true)));
            match (block.kind, block.phase, reduction) {
                (Kind::Communication, ..) => block.size = 0,
                (Kind::Gradients, Phase::Backward, Some((end, is_root))) => {
                    let until = Time::after(end, Slot::Reduce);
                    added.blocks.push(Block { until, ..*block });
                    let bytes = reduced.entry((end, is_root)).or_default();
                    *bytes = bytes.saturating_add(block.size);
                    (block.from, block.size) = (until, block.size.div_ceil(self.ranks.into()));
                }
                (Kind::Parameters | Kind::Gradients | Kind::OptimizerState, ..)
                | (_, Phase::Optimizer, _) => block.size = block.size.div_ceil(self.ranks.into()),
                _ => {}
            }
        }
        // The copy that is reduced is kept until the next unit makes its own.
        let ends: Vec<_> = reduced.keys().copied().collect();
        for (row, (&(end, is_root), &bytes)) in reduced.iter().enumerate() {
            let next = ends.get(row + 1).filter(|_| !is_root).map(|next| next.0);
            let until =
                next.map_or(Time::after(end, Slot::Gather), |it| Time::after(it, Slot::Copy));
            let lane = if is_root { weight.lane } else { REDUCE_LANE };
            added.add(bytes, lane, Time::after(end, Slot::Copy), until);
        }

        let bytes_of = |visit: &Visit| weights.get(visit.layer).copied().unwrap_or(0);
        for (row, visit) in visits.iter().enumerate() {
            let next = visits.get(row + 1).filter(|next| next.start == visit.end);
            let fetched = next.map_or(visit.end, |next| next.start);
            let gathered =
                (Time::after(visit.start, Slot::Gather), Time::after(fetched, Slot::Prefetch));
            added.gather(bytes_of(visit), gathered, (visit.start, visit.end));
        }
        for (row, &((start, end), visit)) in backward.iter().enumerate() {
            let pass = job.pass_at(start + 1).map_or(start, |pass| pass.backward);
            let earlier = row.checked_sub(1).map_or(pass, |row| backward[row].0.0.max(pass));
            let fetched =
                (Time::after(earlier, Slot::Prefetch), Time::after(start, Slot::Prefetch));
            added.gather(bytes_of(visit), fetched, (start, end));
        }
        for &Pass { forward, end, .. } in &job.passes {
            let gathered =
                (Time::after(forward, Slot::Gather), Time::after(forward, Slot::Prefetch));
            added.gather(root, gathered, (forward, end));
        }
        // A snapshot only suggests which weights are whose. cuDNN may copy a recurrent layer's again.
        let is_rough = job.index.layers.is_empty() || job.runs_code_in("torch/nn/modules/rnn.py");
        for mut block in added.blocks {
            match bound {
                Bound::Least if is_rough => block.scale(0.5),
                Bound::Most if is_rough => block.scale(2.0),
                _ => {}
            }
            schedule.push(block);
        }
    }

    /// The bytes of the weights of each unit, and of the root.
    fn unit_bytes(&self, job: &Job<'_>) -> (Vec<u64>, u64) {
        let Some(group) = self.units else {
            return (Vec::new(), total(job.weights().map(|it| it.size)));
        };
        let mut units = vec![0u64; group.layers.len()];
        if group.name == GroupName::Unnamed {
            for (visit, (start, end)) in
                group.visits.iter().filter_map(|it| Some((it, it.backward?)))
            {
                let gradients =
                    job.between(start, end).iter().filter(|it| it.kind == Kind::Gradients);
                units[visit.layer] = units[visit.layer].max(total(gradients.map(|it| it.size)));
            }
        }
        for (weight, layer) in job.weights().filter_map(|it| Some((it, job.layer(it)?))) {
            let is_inside = |unit: &String| {
                layer.path.strip_prefix(unit).is_some_and(|it| it.is_empty() || it.starts_with('.'))
            };
            if let Some(row) = group.layers.iter().position(|paths| paths.iter().any(is_inside)) {
                units[row] = units[row].saturating_add(weight.size);
            }
        }
        let all = total(job.weights().map(|weight| weight.size));
        let root = all.saturating_sub(total(units.iter().copied()));
        (units, root)
    }
}

/// A weight that several layers share gets a gradient from each, and all but one are added to that one.
/// These are the rows of those.
fn extra_gradients(job: &Job<'_>, schedule: &Schedule<'_>) -> HashSet<usize> {
    let mut weights = HashMap::<u64, usize>::default();
    job.weights().for_each(|weight| *weights.entry(weight.size).or_default() += 1);
    let mut gradients = HashMap::<_, Vec<_>>::default();
    for (row, block) in schedule.iter().enumerate() {
        if (block.kind, block.phase) == (Kind::Gradients, Phase::Backward) {
            let pass = job.pass_at(block.from.moment).map(|pass| pass.end);
            gradients.entry((pass, block.size)).or_default().push((Reverse(block.until), row));
        }
    }
    let extra = gradients.into_iter().flat_map(|((_, size), mut same)| {
        same.sort_unstable();
        same.into_iter().skip(weights.get(&size).copied().unwrap_or(usize::MAX)).map(|(_, row)| row)
    });
    extra.collect()
}

/// The blocks that FSDP adds.
struct Buffers<'a> {
    blocks: Vec<Block<'a>>,
    like: Block<'a>,
}

impl Buffers<'_> {
    fn add(&mut self, size: u64, lane: Lane, from: Time, until: Time) {
        self.blocks.push(Block { from, until, size, lane, ..self.like });
    }

    /// The buffer that a unit arrives in, and the weights that are unpacked from it while it runs.
    fn gather(&mut self, size: u64, (from, until): (Time, Time), (start, end): (u64, u64)) {
        self.add(size, GATHER_LANE, from, until);
        let (from, until) = (Time::after(start, Slot::Unpack), Time::after(end, Slot::Return));
        self.add(size, self.like.lane, from, until);
    }
}
