//! Replays a job under other settings of PyTorch's caching allocator.

pub mod setup;
mod verdict;

use memgauge_allocator::{Limits, Refusal, Script, Settings};
use memgauge_trace::{DeviceKind, DeviceTrace, Rerun, Trace};
use rayon::prelude::*;
use setup::{SEGMENT_ROUNDING, Setup};
pub use verdict::{Candidate, Effect, Recommendation, SettingsVerdict};

use crate::index::device::DeviceIndex;
use crate::index::usage::UsageScan;

const EXPANDABLE: &str = "expandable_segments:True";

/// The settings that `tune` tries by default. The first of equals wins, so the simplest come first.
const SEARCH: [&str; 8] = [
    "",
    EXPANDABLE,
    "max_split_size_mb:512",
    "roundup_power2_divisions:8",
    "max_split_size_mb:128",
    "max_split_size_mb:2048",
    "roundup_power2_divisions:2",
    "max_split_size_mb:512,roundup_power2_divisions:8",
];

/// A report tries only this many of those.
const QUICK_SEARCH_LEN: usize = 4;

/// Why a trace cannot be replayed.
#[derive(Debug)]
pub enum TuneError {
    /// The trace is of the CPU, which has no caching allocator.
    Cpu,
    /// The trace has no request to replay.
    NoHistory,
    /// So many blocks are free at once that a replay would take too long.
    TooManyFreeBlocks,
    /// One of the user's settings cannot be used.
    Setting {
        /// The setting as the user gave it.
        text: String,
        /// What is wrong with it.
        refusal: Refusal,
    },
    /// The capacity leaves nothing for the allocator.
    Capacity {
        /// The capacity that the user gave.
        capacity_bytes: u64,
        /// The memory that is in use outside the allocator.
        outside_bytes: u64,
    },
}

/// What limits the accuracy of a replay.
#[derive(Debug, Clone)]
pub enum ReplayCaveat {
    HistoryHasGaps,
    /// The recorded settings cannot be replayed, so the defaults stand in for them.
    UnusableSettings {
        text: String,
        reason: String,
    },
    /// The device's size is taken to be the reserved peak, because the allocator retried.
    SizeFromRetries,
    StartsWithLiveMemory,
    EndsAtFailure,
    OverheadIsUnknown,
    RanOnWindows,
    XpuIsUnchecked,
    ThresholdNeedsFraction,
    FractionNeedsCapacity,
}

/// Settings of the allocator, as text and as parsed.
#[derive(Debug, Clone)]
pub struct Trial {
    pub text: String,
    pub settings: Settings,
}

/// The result of a full search.
pub struct Search {
    pub setup: Setup,
    pub limit_bytes: Option<u64>,
    /// The replay under the recorded settings comes first.
    pub candidates: Vec<Candidate>,
    pub verdict: SettingsVerdict,
    pub caveats: Vec<ReplayCaveat>,
}

/// Replays a device under the user's settings, or under [`SEARCH`] if there are none.
pub fn search(
    trace: &Trace,
    history: &DeviceTrace,
    user_settings: &[String],
    capacity: Option<u64>,
) -> Result<Search, TuneError> {
    let user_trials: Vec<_> = user_settings.iter().map(|it| parse(it)).collect::<Result<_, _>>()?;
    let setup = Setup::new(trace, history, &UsageScan::of(history, &trace.steps), capacity)?;
    let outside_bytes = setup.outside.unwrap_or(0);
    let limits = match capacity {
        Some(capacity_bytes) if capacity_bytes <= outside_bytes => {
            return Err(TuneError::Capacity { capacity_bytes, outside_bytes });
        }
        Some(capacity) => setup.limits_on_a_device_of(capacity),
        None => setup.limits(),
    };

    let mut trials = vec![Trial { text: setup.text.clone(), settings: setup.settings.clone() }];
    trials.extend(if user_trials.is_empty() { variations(&setup, &SEARCH) } else { user_trials });
    let replay = |trial: &Trial| Candidate {
        smallest_capacity_bytes: smallest_capacity(&setup, &setup.script, &trial.settings),
        ..Candidate::new(&trial.text, setup.replay(&trial.settings, limits))
    };
    // We may be inside a Python process that forks, and rayon's global pool would not survive that.
    let mut candidates: Vec<_> = match rayon::ThreadPoolBuilder::new().build() {
        Ok(pool) => pool.install(|| trials.par_iter().map(replay).collect()),
        Err(_) => trials.iter().map(replay).collect(),
    };
    let restarted = candidates[0].clone();
    if capacity.is_none() {
        let smallest_capacity_bytes = restarted.smallest_capacity_bytes;
        candidates[0] = Candidate { smallest_capacity_bytes, ..as_recorded(&setup) };
    }
    Ok(Search {
        limit_bytes: limit_bytes(limits),
        verdict: SettingsVerdict::of(
            &setup,
            limits,
            [&candidates[0], &restarted],
            &candidates[1..],
        ),
        caveats: caveats(&setup, history.device.kind, &trials),
        candidates,
        setup,
    })
}

/// The short search that a report runs.
pub fn quick_search(index: &DeviceIndex<'_>) -> Option<SettingsVerdict> {
    let setup = Setup::new(index.trace, index.history, &index.usage, None).ok()?;
    let replay = |text: &str, settings: &Settings| {
        Candidate::new(text, setup.replay(settings, setup.limits()))
    };
    let recorded = as_recorded(&setup);
    // If the replay does not fail where the job did, it says nothing about other settings.
    if recorded.oom != setup.fatal_failure.is_some() {
        return None;
    }
    let restarted =
        if setup.script.starts_empty() { recorded.clone() } else { replay("", &setup.settings) };
    let trials = variations(&setup, &SEARCH[..QUICK_SEARCH_LEN]);
    let others: Vec<_> = trials.iter().map(|trial| replay(&trial.text, &trial.settings)).collect();
    Some(SettingsVerdict::of(&setup, setup.limits(), [&recorded, &restarted], &others))
}

/// The smallest device on which a dry run's requests succeed, including the overhead.
pub fn needed_capacity(index: &DeviceIndex<'_>) -> Option<u64> {
    let setup = setup_of(index)?;
    smallest_capacity(&setup, &setup.script, &setup.settings)
}

/// What a device needed in a dry run in which no request was refused.
pub fn measure_rerun(index: &DeviceIndex<'_>, is_complete: bool) -> Option<Rerun> {
    let (setup, capacity) = (setup_of(index)?, index.capacity()?);
    let limits = setup.limits_on_a_device_of(capacity);
    let trials =
        variations(&setup, &SEARCH[..QUICK_SEARCH_LEN]).into_iter().filter(|_| is_complete);
    let replays = trials.map(|trial| (setup.replay(&trial.settings, limits), trial.text));
    let best = replays
        .filter(|(replay, _)| !replay.oom)
        .min_by_key(|(it, _)| (it.retries, it.peak_reserved));
    Some(Rerun {
        device_index: index.device().index,
        has_other_guesses: false,
        steps: index.step_count(),
        total_bytes: crate::detect::guesses::total_bytes(index),
        peak_reserved_bytes: index.usage.peak.reserved,
        needed_bytes: smallest_capacity(&setup, &setup.script, &setup.settings)?,
        margin: crate::detect::estimates::margin(index),
        peak_requested_bytes: index.usage.peak.requested,
        is_complete,
        fitting_setting: best.map(|(_, setting)| (setup.variable.to_owned(), setting)),
        calls_without_backward: index.calls.first_calls_without_backward(),
    })
}

/// The allocator of a device. That of a simulated one has the overhead that was set aside.
pub fn setup_of(index: &DeviceIndex<'_>) -> Option<Setup> {
    let setup = Setup::new(index.trace, index.history, &index.usage, None).ok()?;
    Some(Setup { outside: index.overhead().or(setup.outside), ..setup })
}

/// The recorded settings with expandable segments, unless those are on or are not supported.
pub fn expandable(setup: &Setup) -> Option<Trial> {
    variations(setup, &[EXPANDABLE]).pop().filter(|_| !setup.settings.expandable)
}

/// The setting that `tune` recommends, or else the one that needs the smallest device, with what it
/// saves.
pub fn best_setting(index: &DeviceIndex<'_>, capacity: Option<u64>) -> Option<(Trial, u64)> {
    let search = search(index.trace, index.history, &[], None).ok()?;
    let needed = |candidate: &Candidate| candidate.smallest_capacity_bytes;
    let (best, saved) = match search.verdict.recommendation().filter(|_| capacity.is_none()) {
        Some(change) if change.saved_bytes() > 0 => (&change.best, change.saved_bytes()),
        _ => {
            let (recorded, others) = search.candidates.split_first()?;
            let least = others.iter().filter_map(needed).min()?;
            // The bisection is good to half a percent, so the simplest of those near the least wins.
            let best =
                others.iter().find(|it| needed(it).is_some_and(|it| it - least <= least / 100))?;
            (best, needed(recorded)?.saturating_sub(needed(best)?))
        }
    };
    Some((parse(&best.setting).ok()?, saved))
}

/// Accepts a setting as it would be pasted from a shell, with the variable's name and quotes.
fn parse(given: &str) -> Result<Trial, TuneError> {
    let value = given.split_once("ALLOC_CONF=").map_or(given, |(_, value)| value);
    let text = value.trim().trim_matches(['"', '\'']);
    match Settings::parse(text) {
        Ok(settings) => Ok(Trial { text: text.to_owned(), settings }),
        Err(refusal) => Err(TuneError::Setting { text: given.to_owned(), refusal }),
    }
}

fn as_recorded(setup: &Setup) -> Candidate {
    Candidate::new(&setup.text, setup.fidelity.outcome)
}

/// The most that the allocator may hold.
fn limit_bytes(limits: Limits) -> Option<u64> {
    limits.room.map(|room| room.min(limits.cap.unwrap_or(room)))
}

/// Each of `options`, combined with the recorded settings' other options. The recorded settings
/// themselves are left out.
fn variations(setup: &Setup, options: &[&str]) -> Vec<Trial> {
    let texts = options.iter().map(|option| Settings::vary(&setup.text, option));
    let trials =
        texts.filter_map(|text| Some(Trial { settings: Settings::parse(&text).ok()?, text }));
    let supported = trials.filter(|trial| !(trial.settings.expandable && setup.is_on_windows));
    supported.filter(|trial| trial.settings != setup.settings).collect()
}

/// The smallest device that a bisection finds to work. A larger device can occasionally be worse, so
/// an even smaller one may work too.
pub fn smallest_capacity(setup: &Setup, script: &Script, settings: &Settings) -> Option<u64> {
    let outside = setup.outside.unwrap_or(0);
    let works =
        |capacity| !setup.replay_other(script, settings, setup.limits_on_a_device_of(capacity)).oom;
    let unlimited = setup.replay_other(script, settings, Limits::default());
    let mut too_small = script.peaks.requested.saturating_add(outside);
    let mut enough = unlimited.peak_reserved.saturating_add(outside);
    // If the allocator may use only a fraction of the device, the device must be larger.
    if settings.fraction < 1.0 || setup.limits().cap.is_some() {
        enough = (0..8).map(|power| enough.saturating_mul(1 << power)).find(|&size| works(size))?;
    }
    while enough.saturating_sub(too_small) > (enough / 200).max(SEGMENT_ROUNDING) {
        let middle = too_small + (enough - too_small) / 2;
        if works(middle) {
            enough = middle;
        } else {
            too_small = middle;
        }
    }
    (!unlimited.oom).then_some(enough)
}

fn caveats(setup: &Setup, kind: DeviceKind, trials: &[Trial]) -> Vec<ReplayCaveat> {
    let settings = || trials.iter().map(|trial| &trial.settings);
    let has_cap = |settings: &Settings| settings.fraction < 1.0 || setup.limits().cap.is_some();
    let caveats = [
        (!setup.script.starts_empty(), ReplayCaveat::StartsWithLiveMemory),
        (setup.fatal_failure.is_some(), ReplayCaveat::EndsAtFailure),
        (setup.outside.is_none(), ReplayCaveat::OverheadIsUnknown),
        (setup.is_on_windows, ReplayCaveat::RanOnWindows),
        (kind == DeviceKind::Xpu, ReplayCaveat::XpuIsUnchecked),
        (
            settings().any(|it| it.threshold.is_some() && !has_cap(it)),
            ReplayCaveat::ThresholdNeedsFraction,
        ),
        (
            settings().any(|it| it.fraction < 1.0) && setup.limits().device.is_none(),
            ReplayCaveat::FractionNeedsCapacity,
        ),
    ];
    let applicable = caveats.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat));
    setup.caveats.iter().cloned().chain(applicable).collect()
}
