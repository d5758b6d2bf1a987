//! Finds every change that applies to a job, and replays any combination of them.

use std::cell::OnceCell;

use memgauge_allocator::Settings;

use super::allocator_settings::setup::Setup;
use super::allocator_settings::{self, Trial};
use super::change::Change;
use super::job::Job;
use super::layer_groups::Group;
use super::optimizers::Optimizer;
use super::schedule::{self, Bound, Schedule};
use super::unfinished::{self, Coverage};
use super::{autocast, checkpoint, chunk_loss, no_grad, release, remedies, shard, smaller_batch};
use crate::index::kinds::Kind;
use crate::index::stack_roles::Phase;

/// Predictions are good to this share of the peak, so a combination must fit with that to spare.
pub const TOLERANCE: f64 = 0.03;

/// The settings of one cure, from the mildest to the strongest. At most one of them is used.
pub type Options<'a> = Vec<Change<'a>>;

/// The peak of requested memory under some changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Peak {
    pub least: u64,
    pub likely: u64,
    pub most: u64,
}

pub struct Advisor<'a> {
    pub job: &'a Job<'a>,
    pub coverage: Coverage,
    /// The peak with no change.
    pub peak: u64,
    /// Each cure that applies, in the order in which changes are applied.
    pub cures: Vec<Options<'a>>,
    baseline: Schedule<'a>,
    allocator: OnceCell<Option<Setup>>,
}

impl<'a> Advisor<'a> {
    pub fn new(job: &'a Job<'a>, groups: &'a [Group]) -> Self {
        let (baseline, coverage) = unfinished::complete(job);
        let (peak, _) = schedule::peak(&baseline);
        let mut advisor =
            Self { job, coverage, peak, cures: Vec::new(), baseline, allocator: OnceCell::new() };

        let (optimizer, loss) = (Optimizer::of(job), chunk_loss::find(job));
        let fused = optimizer.can_drop_temporaries(job).then(|| optimizer.clone());
        let single = (release::find(job, loss.as_ref()).into_iter().map(Change::Release))
            .chain(remedies::find(job).into_iter().map(Change::Remedy))
            .chain(no_grad::find(job).into_iter().map(Change::NoGrad))
            .chain(fused.map(Change::FusedOptimizer))
            .chain(optimizer.can_be_8bit(job).then_some(Change::Optimizer8Bit(optimizer)))
            .chain(autocast::find(job).map(Change::Autocast));
        let mut cures: Vec<Options<'a>> = single.map(|change| vec![change]).collect();
        for is_inference in [false, true] {
            let batches = smaller_batch::options(job, is_inference);
            cures.push(batches.into_iter().map(Change::SmallerBatch).collect());
        }
        cures.push(Vec::from_iter(loss.map(Change::ChunkLoss)));
        cures.push(advisor.best_of(checkpoint::options(job, groups), Change::Checkpoint));
        cures.push(advisor.best_of(shard::options(job, groups), Change::Shard));
        cures.retain(|options| !options.is_empty());
        advisor.cures = cures;
        advisor
    }

    /// Chooses among groups of layers. The memory of the passes is compared as well as the peak, which
    /// may be somewhere else until other cures are applied.
    fn best_of<T>(&self, choices: Vec<Vec<T>>, change: fn(T) -> Change<'a>) -> Options<'a> {
        let choices = choices.into_iter().map(|it| Vec::from_iter(it.into_iter().map(change)));
        let measured = choices.filter_map(|options| {
            let mut changed = self.changed(&[options.last()?], Bound::Likely);
            let (whole, _) = schedule::peak(&changed);
            changed.retain(|it| it.phase != Phase::Optimizer && it.kind != Kind::OptimizerState);
            Some((options, [whole, schedule::peak(&changed).0].map(|bytes| bytes as f64)))
        });
        // The first group has whole layers. A later one must save more than a prediction's error.
        let best = measured.reduce(|best, other| {
            let [whole, passes] = [0, 1].map(|at| other.1[at] / best.1[at]);
            if whole <= 1.0 && whole.min(passes) < 1.0 - TOLERANCE { other } else { best }
        });
        best.map(|(options, _)| options).unwrap_or_default()
    }

    fn changed(&self, changes: &[&Change<'_>], bound: Bound) -> Schedule<'a> {
        let mut schedule = self.baseline.clone();
        changes.iter().for_each(|change| change.apply(self.job, &mut schedule, bound));
        schedule
    }

    pub fn peak_at(&self, changes: &[&Change<'_>], bound: Bound) -> u64 {
        schedule::peak(&self.changed(changes, bound)).0
    }

    pub fn peak_with(&self, changes: &[&Change<'_>]) -> Peak {
        let [least, likely, most] =
            [Bound::Least, Bound::Likely, Bound::Most].map(|bound| self.peak_at(changes, bound));
        Peak { least: least.min(likely), likely, most: most.max(likely) }
    }

    /// The allocator that the job ran on. The CPU has none.
    pub fn allocator(&self) -> Option<&Setup> {
        self.allocator.get_or_init(|| allocator_settings::setup_of(self.job.index)).as_ref()
    }

    /// Expandable segments, unless they are on already.
    pub fn expandable_segments(&self) -> Option<Trial> {
        allocator_settings::expandable(self.allocator()?)
    }

    /// What the changes add outside the allocator.
    pub fn added_overhead(&self, changes: &[&Change<'_>]) -> u64 {
        let shards = changes.iter().filter_map(|change| match change {
            Change::Shard(shard) => Some(shard.added_overhead(self.job)),
            _ => None,
        });
        shards.sum()
    }

    fn settings<'b>(setup: &'b Setup, changes: &[&'b Change<'_>]) -> &'b Settings {
        let chosen = changes.iter().find_map(|change| match change {
            Change::Allocator(trial) => Some(&trial.settings),
            _ => None,
        });
        chosen.unwrap_or(&setup.settings)
    }

    /// The smallest device on which the changed job runs, including the overhead.
    pub fn needed_capacity(&self, changes: &[&Change<'_>]) -> Option<u64> {
        let (setup, changed) = (self.allocator()?, self.changed(changes, Bound::Likely));
        let settings = Self::settings(setup, changes);
        let needed =
            allocator_settings::smallest_capacity(setup, &schedule::script(&changed), settings)?;
        Some(needed.saturating_add(self.added_overhead(changes)))
    }

    /// Whether the changed job fits, even at the top of its range and with [`TOLERANCE`] to spare.
    pub fn fits(&self, changes: &[&Change<'_>], capacity: u64) -> bool {
        let changed = self.changed(changes, Bound::Most);
        let capacity = capacity.saturating_sub(self.added_overhead(changes));
        let tolerance = if changes.is_empty() { 0.0 } else { TOLERANCE };
        let reduced = (capacity as f64 * (1.0 - tolerance)) as u64;
        let outside = self.allocator().and_then(|setup| setup.outside).unwrap_or(0);
        schedule::peak(&changed).0.saturating_add(outside) <= reduced
            && self.allocator().is_none_or(|setup| {
                let (script, settings) =
                    (schedule::script(&changed), Self::settings(setup, changes));
                // A larger device can be worse, so both are tried.
                [reduced, capacity].into_iter().all(|size| {
                    !setup.replay_other(&script, settings, setup.limits_on_a_device_of(size)).oom
                })
            })
    }

    /// The setting of a cure to list: the mildest that reaches `capacity`, or else the usual one.
    pub fn choose<'b>(&self, options: &'b [Change<'a>], capacity: Option<u64>) -> &'b Change<'a> {
        let usual = match &options[0] {
            Change::Checkpoint(_) => options.last(),
            Change::Shard(it) if it.recorded_ranks == 1 => {
                options.iter().find(|it| it.added_gpus() + 1 >= shard::USUAL_RANKS)
            }
            _ => None,
        };
        let capacity =
            capacity.filter(|&it| self.coverage != Coverage::Partial && !self.fits(&[], it));
        let enough =
            capacity.and_then(|size| mildest(options, |change| self.fits(&[change], size)));
        enough.or(usual).unwrap_or(&options[0])
    }
}

/// The first of `options` that is enough, found by bisection. The result itself has been tried.
pub fn mildest<T>(options: &[T], is_enough: impl Fn(&T) -> bool) -> Option<&T> {
    let (mut too_mild, mut enough) = (0, options.len().checked_sub(1)?);
    if !is_enough(&options[enough]) {
        return None;
    }
    while too_mild < enough {
        let middle = too_mild + (enough - too_mild) / 2;
        if is_enough(&options[middle]) {
            enough = middle;
        } else {
            too_mild = middle + 1;
        }
    }
    Some(&options[enough])
}
