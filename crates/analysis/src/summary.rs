use memgauge_policy::size;
use memgauge_trace::{DeviceTrace, Ending, Outcome, Trace, fact};

use crate::completeness::Gaps;
use crate::scan::{Scan, scan};
use crate::site::Sites;
use crate::{DeviceReport, FileReport, Fit, Oom, holders};

/// All that the commands say of one process. Ranks and the path are filled in by [`crate::Run`].
#[derive(Debug)]
pub struct Summary {
    pub(crate) file: FileReport,
    /// With every holder at the peak.
    pub(crate) devices: Vec<DeviceReport>,
    pub(crate) gaps: Gaps,
    pub(crate) reached_step_limit: bool,
}

impl Summary {
    /// Analyses a trace.
    pub fn of(trace: &Trace) -> Self {
        let mut sites = Sites::new(trace);
        let scans: Vec<_> = trace.devices.iter().map(|it| (it, scan(it, &trace.steps))).collect();
        let devices =
            scans.iter().map(|(history, scan)| device(trace, history, scan, &mut sites)).collect();
        let mut gaps = match trace.capture() {
            None => Gaps::of_snapshot(trace),
            Some(info) => Gaps::of_capture(trace, info, || {
                let (history, scan) = scans.iter().max_by_key(|(_, scan)| scan.end.1.requested)?;
                let state = scan.end.0.state(history);
                Some((state.usage.requested, holders::of(&state, &mut sites).into_iter().next()))
            }),
        };
        for (history, scan) in scans.iter().filter(|(_, scan)| scan.highest.1 < scan.peak.requested)
        {
            gaps.notes.push(format!(
                "The events at the peak of {} are missing, so the holders shown are those of the \
                 highest point that is left, {}.",
                history.device,
                size::format(scan.highest.1),
            ));
        }

        let info = trace.capture();
        let text = |value: &String| Some(value.clone()).filter(|it| !it.is_empty());
        let file = FileReport {
            path: String::new(),
            rank: 0,
            kind: if info.is_some() { "capture" } else { "snapshot" },
            program: info.and_then(|it| text(&it.metadata.program)),
            host: info.and_then(|it| text(&it.metadata.host)),
            pid: pid(trace),
            mesh: trace
                .fact(None, fact::MESH)
                .unwrap_or_default()
                .split(' ')
                .filter_map(axis)
                .collect(),
        };
        let reached_step_limit =
            info.is_some_and(|it| it.ending == Ending::Closed(Outcome::StepLimit));
        Self { file, devices, gaps, reached_step_limit }
    }
}

/// The name and the index in `dp=3/4`.
fn axis(text: &str) -> Option<(String, u32)> {
    let (name, place) = text.rsplit_once('=')?;
    Some((name.to_owned(), place.split('/').next()?.parse().ok()?))
}

fn pid(trace: &Trace) -> Option<u32> {
    trace.capture().map(|it| it.metadata.pid).filter(|&pid| pid != 0)
}

fn device(
    trace: &Trace,
    history: &DeviceTrace,
    scan: &Scan,
    sites: &mut Sites<'_>,
) -> DeviceReport {
    let (highest, highest_bytes) = scan.highest;
    let number = |device, key| trace.fact(device, key)?.parse::<u64>().ok();
    let mut report = DeviceReport {
        name: trace.fact(Some(history.device), fact::NAME).map(str::to_owned),
        capacity_bytes: number(Some(history.device), fact::CAPACITY),
        fit: None,
        rank: 0,
        pid: pid(trace),
        device_type: history.device.kind.name(),
        device_index: history.device.index,
        simulated: history.simulated,
        steps: trace.steps.count(),
        events: history.event_count(),
        peak_requested_bytes: scan.peak.requested,
        peak_reserved_bytes: scan.peak.reserved,
        peak_step: highest
            .step(history, &trace.steps)
            .filter(|_| highest_bytes == scan.peak.requested),
        final_requested_bytes: scan.end.1.requested,
        final_reserved_bytes: scan.end.1.reserved,
        ooms: scan.ooms,
        last_oom: scan.last_oom.map(|(moment, event)| {
            let (state, step) = (moment.state(history), moment.step(history, &trace.steps));
            Oom {
                bytes: event.size,
                device_free_bytes: history.device.caches().then_some(event.address),
                step,
                site: sites.site(event.stack),
                survived: step.is_some_and(|step| step <= trace.steps.count()),
                requested_bytes: state.usage.requested,
                reserved_bytes: state.usage.reserved,
                holders: holders::of(&state, sites),
            }
        }),
        timeline: scan.timeline.clone(),
        holders: holders::of(&highest.state(history), sites),
    };
    if let (true, Some(capacity), Some(overhead_bytes)) =
        (history.simulated, report.capacity_bytes, number(None, fact::OVERHEAD))
    {
        let ending = trace.capture().map(|info| info.ending);
        let came_through =
            matches!(ending, Some(Ending::Closed(Outcome::Finished | Outcome::StepLimit)));
        let fits =
            if report.fatal_oom().is_some() { Some(false) } else { came_through.then_some(true) };
        let spare_bytes =
            capacity.saturating_sub(overhead_bytes).saturating_sub(scan.peak.reserved);
        report.fit = Some(Fit { fits, overhead_bytes, spare_bytes });
    }
    report
}
