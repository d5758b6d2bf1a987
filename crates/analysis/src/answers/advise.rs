//! The answer of `memgauge advise`: what would lower the peak, and what makes the job fit.

use std::cmp::Reverse;

use memgauge_trace::{Device, Trace};
use serde::Serialize;

use super::SCHEMA;
use super::run::Unreadable;
use crate::cures::advisor::{Advisor, Peak};
use crate::cures::change::Change;
use crate::cures::job::Job;
use crate::cures::schedule::Bound;
use crate::cures::unfinished::Coverage;
use crate::cures::{allocator_settings, layer_groups, plan};
use crate::index::device::{DeviceIndex, StackIndex};
use crate::index::site::Site;
use crate::messages::advise as words;

/// A cure is listed if it saves a hundredth of the peak.
const MIN_SHARE: u64 = 100;

/// A report shows a cure that is not enough only if it saves a tenth.
const MIN_SHARE_OF_BEST: u64 = 10;

/// What `memgauge advise` says about the device that the report leads with.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Cures {
    /// [`SCHEMA`].
    pub schema: u32,
    /// The rank of the process.
    pub rank: u32,
    /// `cpu`, `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// The most that tensors ask for with no change. After a failure, it includes what was still to come.
    pub peak_requested_bytes: u64,
    /// Whether the job ran out of memory before it had shown its peak, so that each peak may be higher.
    pub is_lower_bound: bool,
    /// Each cure by itself, the largest saving first.
    pub cures: Vec<Cure>,
    /// How to fit the given capacity, or else the device that the job ran out of.
    pub plan: Option<Plan>,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
}

/// One change to the job.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Cure {
    /// The kind of cure, such as `checkpoint`.
    pub kind: &'static str,
    /// By how much the peak falls. In a plan, this is by how much it would rise without this cure. For
    /// `allocator`, it is reserved memory.
    pub saved_bytes: u64,
    /// The peak with the cure. In a plan, it is the peak with all of the plan's cures.
    pub peak_requested_bytes: u64,
    /// The lowest that peak can be, where the trace leaves it open.
    pub min_peak_requested_bytes: u64,
    /// The highest that it can be.
    pub max_peak_requested_bytes: u64,
    /// The line to change.
    pub site: Option<Site>,
    /// For `checkpoint` and `shard`, the paths of the modules to wrap.
    pub layers: Vec<String>,
    /// For `smaller_batch`, the new size, if the old one is known.
    pub batch_size: Option<u64>,
    /// For `shard`, the number of ranks.
    pub ranks: Option<u32>,
    /// For `allocator`, the value of the allocator's environment variable.
    pub setting: Option<String>,
    /// The change, its price and its effect, in words.
    pub message: String,
    /// The parts of that message.
    #[serde(skip)]
    pub words: words::Words,
}

/// The cheapest combination of cures that fits a device.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Plan {
    /// The size of the device.
    pub capacity_bytes: u64,
    /// Whether any combination fits. It is `None` if the trace ends too early to tell.
    pub fits: Option<bool>,
    /// The cures to apply together. There are none if the job fits as it is, or if nothing fits.
    pub cures: Vec<Cure>,
    /// The peak with those cures. If nothing fits, it is the lowest peak that any combination reaches.
    pub peak_requested_bytes: Option<u64>,
    /// The smallest device for that peak, including fragmentation and the overhead.
    pub needed_bytes: Option<u64>,
    /// The verdict in words.
    pub message: String,
}

/// Calls `answer` with the device as far as it is known. A dry run that ran out of memory holds a
/// second run, which had no limit.
fn with_advisor<T>(
    trace: &Trace,
    device: Device,
    with_code: bool,
    answer: impl FnOnce(&Advisor<'_>) -> T,
) -> Option<T> {
    let unlimited = trace.unlimited_run();
    let stacks = [Some(trace), unlimited.as_ref()].map(|it| Some(StackIndex::new(it?, with_code)));
    let [own, whole] = stacks.each_ref().map(|stacks| {
        let stacks = stacks.as_ref()?;
        Some(DeviceIndex::new(stacks, stacks.trace.devices.iter().find(|it| it.device == device)?))
    });
    let job = match &whole {
        Some(whole) => Job::new(whole, own.as_ref()),
        None => Job::new(own.as_ref()?, None),
    };
    let groups = layer_groups::find(&job);
    Some(answer(&Advisor::new(&job, &groups)))
}

/// The cures for one device. If the job `has_failed` on it, its size is the capacity to reach.
pub fn advise(
    trace: &Trace,
    device: Device,
    capacity: Option<u64>,
    has_failed: bool,
) -> Option<Cures> {
    with_advisor(trace, device, true, |advisor| {
        let index = advisor.job.index;
        let mut cures = listed(advisor, capacity);
        let own_size = || index.capacity().or_else(|| advisor.allocator()?.limits().room);
        let target = capacity.or_else(|| own_size().filter(|_| has_failed));
        cures.extend(allocator_cure(advisor, target));
        cures.sort_by_key(|cure| Reverse(cure.saved_bytes));
        Cures {
            schema: SCHEMA,
            rank: 0,
            device_type: device.kind.name(),
            device_index: device.index,
            peak_requested_bytes: advisor.peak,
            is_lower_bound: advisor.coverage == Coverage::Partial,
            cures,
            plan: target.map(|capacity| Plan::new(advisor, capacity)),
            notes: words::notes(advisor, target.is_some()),
            unreadable: Vec::new(),
        }
    })
}

/// The cure that a report shows after a failure. It is the one that is sure to save most, but one that
/// costs nothing goes first if the tensors then fit, and one that needs more GPUs goes last.
pub fn best_cure(trace: &Trace, device: Device, with_code: bool) -> Option<Cure> {
    with_advisor(trace, device, with_code, |advisor| {
        let room = advisor.allocator().and_then(|setup| {
            Some(advisor.job.index.capacity()?.saturating_sub(setup.outside.unwrap_or(0)))
        });
        let room = room.filter(|_| advisor.coverage != Coverage::Partial).unwrap_or(0);
        let changes = advisor.cures.iter().map(|options| advisor.choose(options, None));
        let peaks = changes.map(|change| (change, advisor.peak_at(&[change], Bound::Most)));
        let helpful = peaks.filter(|&(_, peak)| {
            peak < advisor.peak
                - advisor.peak / if peak <= room { MIN_SHARE } else { MIN_SHARE_OF_BEST }
        });
        let (best, _) = helpful.max_by_key(|&(change, peak)| {
            let is_free = !change.loses_precision()
                && change.added_time(advisor.job) == 0.0
                && !matches!(change, Change::Shard(_));
            (change.added_gpus() == 0, is_free && peak <= room, Reverse(peak))
        })?;
        Some(Cure::new(advisor, best, advisor.peak, advisor.peak_with(&[best])))
    })?
}

fn listed(advisor: &Advisor<'_>, capacity: Option<u64>) -> Vec<Cure> {
    let changes = advisor.cures.iter().map(|options| advisor.choose(options, capacity));
    let cures = changes.map(|it| Cure::new(advisor, it, advisor.peak, advisor.peak_with(&[it])));
    cures.filter(|cure| cure.saved_bytes > advisor.peak / MIN_SHARE).collect()
}

/// The setting that `tune` recommends.
fn allocator_cure(advisor: &Advisor<'_>, capacity: Option<u64>) -> Option<Cure> {
    let (trial, saved_bytes) = allocator_settings::best_setting(advisor.job.index, capacity)?;
    let (change, peak) = (Change::Allocator(trial), advisor.peak_with(&[]));
    let before = peak.likely.saturating_add(saved_bytes);
    Some(Cure::new(advisor, &change, before, peak))
        .filter(|_| saved_bytes > advisor.peak / MIN_SHARE)
}

impl Cure {
    fn new(advisor: &Advisor<'_>, change: &Change<'_>, before: u64, peak: Peak) -> Self {
        let (site, saved_bytes) = (change.site(advisor.job), before.saturating_sub(peak.likely));
        let words = words::of_change(advisor, change, site.as_ref(), before, peak);
        let mut cure = Self {
            kind: change.name(),
            saved_bytes,
            peak_requested_bytes: peak.likely,
            min_peak_requested_bytes: peak.least,
            max_peak_requested_bytes: peak.most,
            site,
            layers: Vec::new(),
            batch_size: None,
            ranks: None,
            setting: None,
            message: words.whole(),
            words,
        };
        match change {
            Change::Checkpoint(it) => cure.layers = it.group.layers[..it.count].concat(),
            Change::SmallerBatch(it) => cure.batch_size = it.sizes().map(|(_, new)| new),
            Change::Shard(it) => {
                cure.layers = it.units.map(|group| group.layers.concat()).unwrap_or_default();
                cure.ranks = Some(it.ranks);
            }
            Change::Allocator(it) => cure.setting = Some(it.text.clone()),
            _ => {}
        }
        cure
    }
}

impl Plan {
    fn new(advisor: &Advisor<'_>, capacity_bytes: u64) -> Self {
        let (changes, fits) = match plan::cheapest(advisor, capacity_bytes) {
            plan::Plan::NothingFits(changes) => (changes, Some(false)),
            plan::Plan::Fits(_) if advisor.coverage == Coverage::Partial => (Vec::new(), None),
            plan::Plan::Fits(changes) => (changes, Some(true)),
        };
        let changes: Vec<_> = changes.iter().collect();
        let peak = advisor.peak_with(&changes);
        let needed_bytes = advisor.needed_capacity(&changes).filter(|_| fits.is_some());
        let cure = |row: usize| {
            let others = [&changes[..row], &changes[row + 1..]].concat();
            let before = match changes[row] {
                Change::Allocator(_) => {
                    let [without, with] = [advisor.needed_capacity(&others), needed_bytes];
                    peak.likely
                        .saturating_add(without.unwrap_or(0).saturating_sub(with.unwrap_or(0)))
                }
                _ => advisor.peak_at(&others, Bound::Likely),
            };
            Cure::new(advisor, changes[row], before, peak)
        };
        let mut cures: Vec<_> =
            (0..changes.len()).filter(|_| fits == Some(true)).map(cure).collect();
        cures.sort_by_key(|cure| Reverse(cure.saved_bytes));
        Self {
            capacity_bytes,
            fits,
            message: words::plan(fits, &changes, capacity_bytes, peak, needed_bytes),
            cures,
            peak_requested_bytes: fits.map(|_| peak.likely),
            needed_bytes,
        }
    }
}
