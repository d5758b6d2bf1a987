//! `memgauge tune`: the job replayed under other settings of its allocator.

mod setup;

use memgauge_allocator::{Limits, Outcome, Refusal, Settings};
use memgauge_trace::{DeviceKind, Trace};
use memgauge_units::size::{format, grouped};
use rayon::prelude::*;
use serde::Serialize;
pub(crate) use setup::Setup;

use crate::scan::scan;
use crate::{SCHEMA, Unreadable};

/// The default search. Of equals the first wins, so the simplest come first.
pub(crate) const SEARCH: [&str; 8] = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:512",
    "roundup_power2_divisions:8",
    "max_split_size_mb:128",
    "max_split_size_mb:2048",
    "roundup_power2_divisions:2",
    "max_split_size_mb:512,roundup_power2_divisions:8",
];

const GRAIN: u64 = 2 << 20;

/// Why there is no answer.
#[derive(Debug, thiserror::Error)]
pub enum TuneError {
    /// The trace is of the CPU.
    #[error(
        "it is a trace of the CPU, which has no caching allocator and so nothing to tune; `memgauge dry-run` records the job on a simulated GPU"
    )]
    Cpu,
    /// It has no request to replay.
    #[error(
        "it has no history to replay; record one with `memgauge run`, or with _record_memory_history()"
    )]
    NoHistory,
    /// A replay would take too long.
    #[error("over 20,000 of its blocks are free or waiting at once, which is too many to replay")]
    Tangled,
    /// One of the user's settings.
    #[error("cannot try {0}: {1}")]
    Setting(String, Refusal),
    /// The capacity leaves the allocator nothing.
    #[error("a capacity of {} leaves nothing after the {} in use outside the allocator", format(*.0), format(*.1))]
    Capacity(u64, u64),
}

/// What `memgauge tune` says, of the device that the report leads with.
#[derive(Debug, Clone, Serialize)]
pub struct Tune {
    /// [`SCHEMA`].
    pub schema: u32,
    /// The process's rank.
    pub rank: u32,
    /// `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// What the allocator may have in each replay. `None` for no limit.
    pub limit_bytes: Option<u64>,
    /// The most that tensors asked for, which no setting can go below.
    pub peak_requested_bytes: u64,
    /// How well the replay under the recorded settings matches what happened.
    pub recorded: Match,
    /// The recorded settings first, and then the others.
    pub candidates: Vec<Candidate>,
    /// The setting to use, if any helps.
    pub best: Option<String>,
    /// The environment variable to put it in.
    pub variable: &'static str,
    /// The verdict in words.
    pub message: String,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// As in the report.
    pub unreadable: Vec<Unreadable>,
}

/// The model against the trace.
#[derive(Debug, Clone, Serialize)]
pub struct Match {
    /// Whether every address and every segment is as recorded.
    pub exact: bool,
    /// Requests in the trace.
    pub requests: u64,
    /// Those that got the recorded address, or failed as recorded.
    pub same_placements: u64,
    /// The true reserved peak.
    pub peak_reserved_bytes: u64,
    /// The model's.
    pub replayed_reserved_bytes: u64,
}

/// One replay.
#[derive(Debug, Clone, Serialize)]
pub struct Candidate {
    /// The variable's value. Empty for the defaults.
    pub setting: String,
    /// The most that the allocator held.
    pub peak_reserved_bytes: u64,
    /// How often it gave back its whole cache to serve a request.
    pub retries: u64,
    /// Segments allocated, freed, mapped and unmapped.
    pub driver_calls: u64,
    /// Whether it ran out of memory.
    pub oom: bool,
    /// The smallest device on which it would not, to within half a percent.
    pub smallest_capacity_bytes: Option<u64>,
}

impl Candidate {
    pub(crate) fn new(setting: &str, outcome: Outcome) -> Self {
        let Outcome { peak_reserved: peak_reserved_bytes, retries, driver_calls, oom } = outcome;
        Self {
            setting: setting.into(),
            peak_reserved_bytes,
            retries,
            driver_calls,
            oom,
            smallest_capacity_bytes: None,
        }
    }

    /// Less is better.
    fn badness(&self) -> (bool, u64, u64) {
        (self.oom, self.retries, self.peak_reserved_bytes)
    }

    /// By enough to be worth a change.
    fn beats(&self, other: &Self) -> bool {
        let saves = other.peak_reserved_bytes.saturating_sub(self.peak_reserved_bytes);
        let is_leaner = self.retries <= other.retries
            && saves >= (other.peak_reserved_bytes / 33).max(16 * GRAIN);
        !self.oom && (other.oom || 2 * self.retries < other.retries || is_leaner)
    }
}

/// Replays the device of `trace` with this kind and index under `tries`, or with none a search.
pub fn tune(
    trace: &Trace,
    device: (&str, u8),
    tries: &[String],
    capacity: Option<u64>,
) -> Result<Tune, TuneError> {
    let read = |text: &String| {
        // As it would be pasted from a shell.
        let value = text
            .split_once("ALLOC_CONF=")
            .map_or(&**text, |it| it.1)
            .trim()
            .trim_matches(['"', '\'']);
        Settings::parse(value)
            .map(|it| (value.to_owned(), it))
            .map_err(|it| TuneError::Setting(text.clone(), it))
    };
    let tries: Vec<_> = tries.iter().map(read).collect::<Result<_, _>>()?;
    let history =
        trace.devices.iter().find(|it| (it.device.kind.name(), it.device.index) == device);
    let history = history.ok_or(TuneError::NoHistory)?;
    let mut setup = Setup::new(trace, history, &scan(history, &trace.steps), capacity)?;
    let outside = setup.outside.unwrap_or(0);
    let limits = match capacity {
        Some(capacity) if capacity <= outside => {
            return Err(TuneError::Capacity(capacity, outside));
        }
        Some(capacity) => setup.on_a_device_of(capacity),
        None => setup.limits,
    };

    let mut settings = vec![(setup.text.clone(), setup.settings.clone())];
    settings.extend(if tries.is_empty() { setup.search(&SEARCH) } else { tries });
    let replay = |(text, settings): &(String, Settings)| Candidate {
        smallest_capacity_bytes: setup.smallest_capacity(settings),
        ..Candidate::new(text, setup.script.replay(settings, setup.fidelity.rules, limits))
    };
    // The global pool would not survive a fork of the Python process that we may be in.
    let mut candidates: Vec<_> = match rayon::ThreadPoolBuilder::new().build() {
        Ok(pool) => pool.install(|| settings.par_iter().map(replay).collect()),
        Err(_) => settings.iter().map(replay).collect(),
    };
    let afresh = candidates[0].clone();
    if capacity.is_none() {
        let smallest_capacity_bytes = afresh.smallest_capacity_bytes;
        candidates[0] = Candidate { smallest_capacity_bytes, ..setup.as_recorded() };
    }
    let best = best(&candidates, &afresh);
    let message = match best {
        Some(best) => setup.recommend(best, &candidates[0], limits),
        None => setup.despair(&candidates[0], limits),
    };

    let mut notes = std::mem::take(&mut setup.notes);
    notes.extend(setup.caveats(history.device.kind, &settings));
    let fidelity = setup.fidelity;
    Ok(Tune {
        schema: SCHEMA,
        rank: 0,
        device_type: history.device.kind.name(),
        device_index: history.device.index,
        limit_bytes: limits.room.map(|room| room.min(limits.cap.unwrap_or(room))),
        peak_requested_bytes: setup.script.peaks.requested,
        recorded: Match {
            exact: fidelity.is_exact(),
            requests: fidelity.requests,
            same_placements: fidelity.same_placements,
            peak_reserved_bytes: setup.script.peaks.reserved,
            replayed_reserved_bytes: fidelity.outcome.peak_reserved,
        },
        best: best.map(|it| it.setting.clone()),
        candidates,
        variable: setup.variable,
        message,
        notes,
        unreadable: Vec::new(),
    })
}

/// The first of `candidates` is as recorded. Where the history starts late, the others start without
/// its cache, so they must also beat the recorded settings started `afresh`.
pub(crate) fn best<'a>(candidates: &'a [Candidate], afresh: &Candidate) -> Option<&'a Candidate> {
    let (recorded, others) = candidates.split_first()?;
    let helps = |it: &&Candidate| {
        it.beats(recorded) && (it.beats(afresh) || recorded.oom && it.badness() < afresh.badness())
    };
    others.iter().filter(helps).min_by_key(|it| it.badness())
}

impl Setup {
    pub(crate) fn as_recorded(&self) -> Candidate {
        Candidate::new(&self.text, self.fidelity.outcome)
    }

    /// Each of `sizings` with the recorded settings' other options, unless that is what was recorded.
    pub(crate) fn search(&self, sizings: &[&str]) -> Vec<(String, Settings)> {
        let texts = sizings.iter().map(|sizing| Settings::vary(&self.text, sizing));
        let read = texts.filter_map(|text| Some((Settings::parse(&text).ok()?, text)));
        let works_here = read.filter(|(settings, _)| !(settings.expandable && self.is_on_windows));
        works_here.filter(|it| it.0 != self.settings).map(|it| (it.1, it.0)).collect()
    }

    fn on_a_device_of(&self, capacity: u64) -> Limits {
        let share = self
            .limits
            .cap
            .zip(self.limits.device)
            .map(|(cap, device)| cap as f64 / device.max(1) as f64);
        let room = Some(capacity.saturating_sub(self.outside.unwrap_or(0)));
        Limits { room, device: Some(capacity), cap: share.map(|it| (it * capacity as f64) as u64) }
    }

    /// More memory can now and then be worse, so this is the least that a bisection finds to work.
    fn smallest_capacity(&self, settings: &Settings) -> Option<u64> {
        let outside = self.outside.unwrap_or(0);
        let replay = |limits| self.script.replay(settings, self.fidelity.rules, limits);
        let works = |capacity| !replay(self.on_a_device_of(capacity)).oom;
        let unlimited = replay(Limits::default());
        let (mut fails, mut enough) = (
            self.script.peaks.requested.saturating_add(outside),
            unlimited.peak_reserved.saturating_add(outside),
        );
        // Under a fraction, the device must be larger than what the allocator holds.
        if settings.fraction < 1.0 || self.limits.cap.is_some() {
            enough = (0..8).map(|power| enough.saturating_mul(1 << power)).find(|&it| works(it))?;
        }
        while enough.saturating_sub(fails) > (enough / 200).max(GRAIN) {
            let middle = fails + (enough - fails) / 2;
            *(if works(middle) { &mut enough } else { &mut fails }) = middle;
        }
        (!unlimited.oom).then_some(enough)
    }

    pub(crate) fn recommend(
        &self,
        best: &Candidate,
        recorded: &Candidate,
        limits: Limits,
    ) -> String {
        let change = match &*best.setting {
            "" => format!("Unset {}.", self.variable),
            setting => format!("Try {}={setting}.", self.variable),
        };
        let room = limits.room.map(|room| room.min(limits.cap.unwrap_or(room)));
        let spare = room
            .map(|it| {
                format!(" with {} to spare", format(it.saturating_sub(best.peak_reserved_bytes)))
            })
            .unwrap_or_default();
        let [before, after] = [recorded, best].map(|it| format(it.peak_reserved_bytes));
        let result = match self.fatal {
            Some(step) => {
                let place =
                    step.map(|step| format!(" in step {}", grouped(step))).unwrap_or_default();
                format!(
                    "gets past its failure{place}{spare}. What it needs after that was not recorded"
                )
            }
            None if recorded.oom => format!("fits{spare}"),
            None if recorded.retries > best.retries => format!(
                "reserves {after}, and retries {} times instead of {}",
                best.retries, recorded.retries
            ),
            None => format!("reserves {after} instead of {before}"),
        };
        let is_new = !self.settings.expandable
            && Settings::parse(&best.setting).is_ok_and(|it| it.expandable);
        let conflict = if is_new && self.variable != "PYTORCH_NPU_ALLOC_CONF" {
            " Expandable segments conflict with legacy CUDA IPC, as for sharing tensors with an inference server."
        } else {
            ""
        };
        format!("{change} Replayed so, this run {result}.{conflict}")
    }

    pub(crate) fn despair(&self, recorded: &Candidate, limits: Limits) -> String {
        let (requested, reserved) =
            (format(self.script.peaks.requested), format(recorded.peak_reserved_bytes));
        let why = match (recorded.oom, limits.room) {
            (true, Some(room)) => format!(
                "the job runs out of {} under each",
                format(room.min(limits.cap.unwrap_or(room)))
            ),
            _ => format!(
                "none saves much of the {reserved} that is reserved for {requested} of tensors"
            ),
        };
        let on = if self.settings.expandable { " Expandable segments are on already." } else { "" };
        format!("No setting that was tried helps: {why}.{on}")
    }

    fn caveats(&self, kind: DeviceKind, tried: &[(String, Settings)]) -> Vec<String> {
        let has_cap = |it: &Settings| it.fraction < 1.0 || self.limits.cap.is_some();
        let caveats = [
            (
                !self.script.starts_empty(),
                "The history starts with memory in use. For other settings, that is laid out anew and its cache is dropped, so their figures are estimates, and lean low.",
            ),
            (
                self.fatal.is_some(),
                "The trace ends at a failure, so each figure holds only up to there: the whole job may need a larger device than the smallest shown.",
            ),
            (
                self.outside.is_none(),
                "What the CUDA context and NCCL take is not recorded, so a capacity here is what PyTorch alone may have.",
            ),
            (
                self.is_on_windows,
                "This job ran on Windows, where PyTorch ignores expandable_segments.",
            ),
            (
                kind == DeviceKind::Xpu,
                "An XPU's allocator is taken to work as CUDA's does, which has not been checked.",
            ),
            (
                tried.iter().any(|it| it.1.threshold.is_some() && !has_cap(&it.1)),
                "garbage_collection_threshold does nothing unless per_process_memory_fraction is below 1.",
            ),
            (
                tried.iter().any(|it| it.1.fraction < 1.0) && self.limits.device.is_none(),
                "per_process_memory_fraction needs the device's size: give --capacity.",
            ),
        ];
        caveats.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect()
    }
}
