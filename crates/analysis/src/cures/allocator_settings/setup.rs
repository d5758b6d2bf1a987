//! Works out from a trace the settings and the limits of the allocator that it was recorded on.

use memgauge_allocator::{Fidelity, Limits, Order, Outcome, Script, Settings};
use memgauge_trace::{Action, Device, DeviceKind, DeviceTrace, Trace, fact, stat};

use super::{ReplayCaveat, TuneError};
use crate::index::memory_cap;
use crate::index::usage::{FailedRequest, UsageScan};

/// The caching allocator rounds each large segment up to a multiple of this.
pub const SEGMENT_ROUNDING: u64 = 2 << 20;

pub const NPU_VARIABLE: &str = "PYTORCH_NPU_ALLOC_CONF";

pub struct Setup {
    pub script: Script,
    /// The recorded settings as text.
    pub text: String,
    pub settings: Settings,
    /// The memory of the device that the allocator cannot have, where that is known.
    pub outside: Option<u64>,
    /// How well a replay under the recorded settings matches the trace.
    pub fidelity: Fidelity,
    /// The environment variable that this backend and this release of PyTorch read.
    pub variable: &'static str,
    /// On Windows, PyTorch ignores `expandable_segments`.
    pub is_on_windows: bool,
    /// The last failed request, if the job did not survive it.
    pub fatal_failure: Option<FailedRequest>,
    pub caveats: Vec<ReplayCaveat>,
}

impl Setup {
    /// `given_capacity` is the size that the user asks about, which may be that of the recorded device.
    pub fn new(
        trace: &Trace,
        history: &DeviceTrace,
        usage: &UsageScan,
        given_capacity: Option<u64>,
    ) -> Result<Self, TuneError> {
        let (device, mut caveats) = (history.device, Vec::new());
        if !device.has_caching_allocator() {
            return Err(TuneError::Cpu);
        }
        let fatal_failure = usage.last_failure.filter(|failure| !failure.survived);
        let position = fatal_failure.map_or(usage.highest, |failure| failure.position);
        let stretch = &history.stretches[position.stretch];
        if !stretch.events.actions().iter().any(|it| matches!(it, Action::Alloc | Action::Oom)) {
            return Err(TuneError::NoHistory);
        }
        caveats.extend((history.stretches.len() > 1).then_some(ReplayCaveat::HistoryHasGaps));
        let mut script = Script::new(trace, device, stretch, fatal_failure.is_some());
        let (text, settings) = recorded_settings(trace, &script, &mut caveats);
        let limits = recorded_limits(trace, device, &script, &settings, &mut caveats);

        // Some settings depend on the device's size, which a snapshot lacks, so the user's is tried.
        let given =
            given_capacity.filter(|&it| limits.device.is_none() && it >= script.peaks.reserved);
        let given = given.map(|size| Limits { room: Some(size), device: Some(size), cap: None });
        let guesses = match given {
            Some(given) if settings.fraction < 1.0 => (given, Some(limits)),
            given => (limits, given),
        };
        let is_old = torch_version(trace).is_some_and(|version| version < (2, 13));
        let order = if is_old { Order::Address } else { Order::Creation };
        let fidelity = script.calibrate(&settings, guesses, order, device.kind == DeviceKind::Npu);
        Ok(Self {
            fidelity: fidelity.ok_or(TuneError::TooManyFreeBlocks)?,
            script,
            text,
            settings,
            outside: limits.device.zip(limits.room).map(|(size, room)| size.saturating_sub(room)),
            variable: variable(trace, device.kind),
            is_on_windows: is_on_windows(trace),
            fatal_failure,
            caveats,
        })
    }

    /// The limits under which the replay matches the trace best.
    pub fn limits(&self) -> Limits {
        self.fidelity.limits
    }

    /// The limits on a device of another size. A cap stays the same fraction of the device.
    pub fn limits_on_a_device_of(&self, capacity: u64) -> Limits {
        let Limits { cap, device, .. } = self.limits();
        let fraction = cap.zip(device).map(|(cap, device)| cap as f64 / device.max(1) as f64);
        Limits {
            room: Some(capacity.saturating_sub(self.outside.unwrap_or(0))),
            device: Some(capacity),
            cap: fraction.map(|fraction| (fraction * capacity as f64) as u64),
        }
    }

    pub fn replay(&self, settings: &Settings, limits: Limits) -> Outcome {
        self.replay_other(&self.script, settings, limits)
    }

    /// Replays other requests than the recorded ones on the same allocator.
    pub fn replay_other(&self, script: &Script, settings: &Settings, limits: Limits) -> Outcome {
        script.replay(settings, self.fidelity.rules, limits)
    }
}

fn recorded_settings(
    trace: &Trace,
    script: &Script,
    caveats: &mut Vec<ReplayCaveat>,
) -> (String, Settings) {
    let mut text = trace.fact(None, fact::ALLOCATOR_SETTINGS).unwrap_or_default().to_owned();
    let mut settings = Settings::parse(&text).unwrap_or_else(|refusal| {
        let (text, reason) = (std::mem::take(&mut text), refusal.to_string());
        caveats.push(ReplayCaveat::UnusableSettings { text, reason });
        Settings::default()
    });
    // The events show whether segments were expandable, whatever the recorded text says.
    if let Some(expandable) = script.is_expandable().filter(|&it| it != settings.expandable) {
        settings.expandable = expandable;
        text = Settings::vary(&text, if expandable { "expandable_segments:True" } else { "" });
    }
    (text, settings)
}

fn recorded_limits(
    trace: &Trace,
    device: Device,
    script: &Script,
    settings: &Settings,
    caveats: &mut Vec<ReplayCaveat>,
) -> Limits {
    let latest = |name| trace.steps.series(Some(device), name)?.values.last().copied();
    let number = |device, key| trace.fact(device, key)?.parse::<u64>().ok();
    let (capacity, peak) = (number(Some(device), fact::CAPACITY), script.peaks.reserved);
    let outside = latest(stat::OUTSIDE).or(number(None, fact::OVERHEAD));
    let room = match script.last_failure {
        Some([_, reserved, free]) => Some(reserved.saturating_add(free)),
        None if script.retried_at_peak() && outside.is_none() => {
            caveats.push(ReplayCaveat::SizeFromRetries);
            Some(peak)
        }
        None => capacity.map(|size| size.saturating_sub(outside.unwrap_or(0)).max(peak)),
    };
    let has_room =
        |[request, _, free]: [u64; 3]| free >= request.saturating_add(10 * SEGMENT_ROUNDING);
    let was_refused_with_room = script.last_failure.is_some_and(has_room);
    // A garbage collection threshold works only under a cap, so it is evidence of one.
    let has_cap_of_unknown_size = was_refused_with_room
        && if settings.fraction < 1.0 { capacity.is_none() } else { settings.threshold.is_some() };
    let cap = memory_cap::recorded_bytes(trace, device).or(has_cap_of_unknown_size.then_some(peak));
    // If there was no cap, the driver refused to give more than the peak.
    let is_driver_limit = was_refused_with_room && cap.is_none() && settings.fraction == 1.0;
    Limits { room: if is_driver_limit { Some(peak) } else { room }, device: capacity, cap }
}

/// The major and the minor version of PyTorch. Only a capture has them.
fn torch_version(trace: &Trace) -> Option<(u32, u32)> {
    let mut parts = trace.capture()?.metadata.torch.split('.').map(|part| part.parse().ok());
    parts.next()?.zip(parts.next()?)
}

/// The variable to put settings in. PyTorch reads only the first of these that is set.
fn variable(trace: &Trace, kind: DeviceKind) -> &'static str {
    let names @ [first, _, last] =
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let in_use = trace.fact(None, fact::ALLOCATOR_VARIABLE);
    // Every release reads the first name. Only newer ones read the last.
    let reads_last = torch_version(trace).is_some_and(|version| version >= (2, 10));
    match (kind, names.into_iter().find(|name| in_use == Some(name))) {
        (DeviceKind::Npu, _) => NPU_VARIABLE,
        (DeviceKind::Cuda, _) if !reads_last => first,
        (_, Some(name)) => name,
        (DeviceKind::Cuda, None) if in_use.is_none() => first,
        _ => last,
    }
}

/// A trace does not name its operating system, but a path with a drive letter shows it.
fn is_on_windows(trace: &Trace) -> bool {
    let has_drive =
        |file: &str| matches!(file.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'\\' | b'/', ..]);
    trace.stacks.all_frames().any(|frame| has_drive(frame.file))
}
