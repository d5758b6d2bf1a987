//! What a trace tells of the allocator that it was recorded on.

use memgauge_allocator::{Fidelity, Limits, Order, Script, Settings};
use memgauge_trace::{Action, DeviceKind, DeviceTrace, Trace, fact, stat};

use super::TuneError;
use crate::memory_cap;
use crate::scan::Scan;

const GRAIN: u64 = 2 << 20;

pub struct Setup {
    pub script: Script,
    /// The recorded settings, as text and as read.
    pub text: String,
    pub settings: Settings,
    pub limits: Limits,
    /// What of the device is not the allocator's to have, where that is known.
    pub outside: Option<u64>,
    pub fidelity: Fidelity,
    /// The environment variable that this backend and release read.
    pub variable: &'static str,
    /// PyTorch ignores `expandable_segments` there.
    pub is_on_windows: bool,
    /// Whether the job did not get over its last failed request, and that request's step.
    pub fatal: Option<Option<u64>>,
    pub notes: Vec<String>,
}

/// The release of torch, in a capture.
fn version(trace: &Trace) -> Option<(u32, u32)> {
    let mut parts = trace.capture()?.metadata.torch.split('.').map(|it| it.parse().ok());
    parts.next()?.zip(parts.next()?)
}

/// The variable to put settings in. PyTorch reads only the first of these that is set.
fn variable(trace: &Trace, kind: DeviceKind) -> &'static str {
    let names @ [first, _, last] =
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let in_use = trace.fact(None, fact::ALLOCATOR_VARIABLE);
    // Every release reads the first name. Only newer ones read the last.
    let reads_last = version(trace).is_some_and(|it| it >= (2, 10));
    match (kind, names.into_iter().find(|name| in_use == Some(name))) {
        (DeviceKind::Npu, _) => "PYTORCH_NPU_ALLOC_CONF",
        (DeviceKind::Cuda, _) if !reads_last => first,
        (_, Some(name)) => name,
        (DeviceKind::Cuda, None) if in_use.is_none() => first,
        _ => last,
    }
}

/// A trace does not name its system, but a path that starts with a drive letter shows it.
fn is_on_windows(trace: &Trace) -> bool {
    let has_drive =
        |file: &str| matches!(file.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'\\' | b'/', ..]);
    trace.stacks.all_frames().any(|frame| has_drive(frame.file))
}

impl Setup {
    /// `given` is the capacity that the user asks about, which may well be the recorded device's.
    pub fn new(
        trace: &Trace,
        history: &DeviceTrace,
        scan: &Scan,
        given: Option<u64>,
    ) -> Result<Self, TuneError> {
        let (device, mut notes) = (history.device, Vec::new());
        if !device.caches() {
            return Err(TuneError::Cpu);
        }
        let failure =
            scan.last_oom.map(|(moment, _)| (moment.stretch, moment.step(history, &trace.steps)));
        let fatal = failure.filter(|it| it.1.is_none_or(|step| step > trace.steps.count()));
        let stretch = &history.stretches[fatal.map_or(scan.highest.0.stretch, |it| it.0)];
        if !stretch.events.actions().iter().any(|it| matches!(it, Action::Alloc | Action::Oom)) {
            return Err(TuneError::NoHistory);
        }
        if history.stretches.len() > 1 {
            notes.push(
                "The history has gaps, so only the part with the failure or the peak is replayed."
                    .into(),
            );
        }
        let mut script = Script::new(trace, device, stretch, fatal.is_some());

        let mut text = trace.fact(None, fact::ALLOCATOR_SETTINGS).unwrap_or_default().to_owned();
        let mut settings = Settings::parse(&text).unwrap_or_else(|refusal| {
            notes.push(format!(
                "The recorded settings, {text}, are taken as the defaults, as {refusal}."
            ));
            text.clear();
            Settings::default()
        });
        if let Some(expandable) = script.is_expandable().filter(|&it| it != settings.expandable) {
            settings.expandable = expandable;
            text = Settings::vary(&text, if expandable { "expandable_segments:True" } else { "" });
        }

        let latest = |name| trace.steps.series(Some(device), name)?.values.last().copied();
        let number = |device, key| trace.fact(device, key)?.parse::<u64>().ok();
        let capacity = number(Some(device), fact::CAPACITY);
        let known_outside = latest(stat::OUTSIDE).or(number(None, fact::OVERHEAD));
        let known_room = capacity.map(|it| it.saturating_sub(known_outside.unwrap_or(0)));
        let peak = script.peaks.reserved;
        let room = match script.last_failure {
            Some([_, reserved, free]) => Some(reserved.saturating_add(free)),
            None if script.shows_pressure() && known_outside.is_none() => {
                notes.push("The device's size is not recorded. As the allocator retried, it is taken to be full at its peak.".into());
                Some(peak)
            }
            None => known_room.map(|it| it.max(peak)),
        };
        let was_refused_with_room = script
            .last_failure
            .is_some_and(|[size, _, free]| free >= size.saturating_add(10 * GRAIN));
        // A garbage collection threshold works only under a cap, so it is evidence of one.
        let has_cap_of_unknown_size = was_refused_with_room
            && if settings.fraction < 1.0 {
                capacity.is_none()
            } else {
                settings.threshold.is_some()
            };
        let cap =
            memory_cap::recorded_bytes(trace, device).or(has_cap_of_unknown_size.then_some(peak));
        // With no cap, it was the driver that gave no more.
        let is_driver_limit = was_refused_with_room && cap.is_none() && settings.fraction == 1.0;
        let room = if is_driver_limit { Some(peak) } else { room };
        let limits = Limits { room, device: capacity, cap };
        // A fraction and a reservation depend on the device's size, which a snapshot lacks.
        let given = given.filter(|&it| capacity.is_none() && it >= peak);
        let guesses = match given.map(|it| Limits { room: Some(it), device: Some(it), cap: None }) {
            Some(given) if settings.fraction < 1.0 => (given, Some(limits)),
            given => (limits, given),
        };

        let order = if version(trace).is_some_and(|it| it < (2, 13)) {
            Order::Address
        } else {
            Order::Creation
        };
        let fidelity = script
            .calibrate(&settings, guesses, order, device.kind == DeviceKind::Npu)
            .ok_or(TuneError::Tangled)?;
        let outside = capacity.zip(room).map(|(capacity, room)| capacity.saturating_sub(room));
        Ok(Self {
            script,
            text,
            settings,
            limits: fidelity.limits,
            outside,
            fidelity,
            variable: variable(trace, device.kind),
            is_on_windows: is_on_windows(trace),
            fatal: fatal.map(|it| it.1),
            notes,
        })
    }
}
