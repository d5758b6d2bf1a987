//! What a trace tells of the allocator that it was recorded on.

use memgauge_allocator::{Fidelity, Limits, Order, Script, Settings};
use memgauge_trace::{Action, DeviceKind, DeviceTrace, Trace, fact, stat};

use super::TuneError;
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
    /// Whether the job did not get over its last failed request, and that request's step.
    pub fatal: Option<Option<u64>>,
    pub notes: Vec<String>,
}

/// The release of torch, in a capture.
fn version(trace: &Trace) -> Option<(u32, u32)> {
    let mut parts = trace.capture()?.metadata.torch.split('.').map(|it| it.parse().ok());
    parts.next()?.zip(parts.next()?)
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
        // A request that failed with room to spare, or a limit below the room, shows a cap.
        let was_capped = script
            .last_failure
            .is_some_and(|[size, _, free]| free >= size.saturating_add(10 * GRAIN));
        let cap = latest(stat::LIMIT)
            .filter(|&it| known_room.is_some_and(|room| it.saturating_add(GRAIN) < room));
        let cap = cap
            .or((was_capped && (capacity.is_none() || settings.fraction == 1.0)).then_some(peak));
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
        let variable = match device.kind {
            DeviceKind::Npu => "PYTORCH_NPU_ALLOC_CONF",
            // Every release reads the older name, and a snapshot does not say which wrote it.
            DeviceKind::Cuda if version(trace).is_none_or(|it| it < (2, 10)) => {
                "PYTORCH_CUDA_ALLOC_CONF"
            }
            _ => "PYTORCH_ALLOC_CONF",
        };
        let outside = capacity.zip(room).map(|(capacity, room)| capacity.saturating_sub(room));
        Ok(Self {
            script,
            text,
            settings,
            limits: fidelity.limits,
            outside,
            fidelity,
            variable,
            fatal: fatal.map(|it| it.1),
            notes,
        })
    }
}
