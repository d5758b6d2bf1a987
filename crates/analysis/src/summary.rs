use memgauge_trace::{Trace, fact, stat};
use memgauge_units::size;

use crate::completeness::Gaps;
use crate::heat::ByStep;
use crate::leaks::{self, DeviceLeaks, Leak};
use crate::meaning::{Meanings, Phase};
use crate::outcome::ProcessEnd;
use crate::pauses::Pauses;
use crate::site::Sites;
use crate::view::View;
use crate::{
    DeviceReport, FileReport, Finding, Fit, Grouping, Holder, advice, cycles, holders, host, oom,
    retries,
};

/// A leaked graph has many sites. `leaks` lists them all.
const LEAK_FINDINGS: usize = 10;

/// All that the commands say of one process. Ranks and the path are filled in by [`crate::Run`].
#[derive(Debug)]
pub struct Summary {
    pub(crate) file: FileReport,
    pub(crate) devices: Vec<DeviceSummary>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) notes: Vec<String>,
    /// The one among the notes that says how the process ended.
    pub(crate) ending_note: Option<String>,
    pub(crate) pauses: Option<Pauses>,
    /// `None` for a snapshot.
    pub(crate) end: Option<ProcessEnd>,
}

#[derive(Debug)]
pub(crate) struct DeviceSummary {
    /// With every holder at the peak.
    pub report: DeviceReport,
    pub modules: Vec<Holder>,
    pub phases: Vec<Holder>,
    pub leaks: DeviceLeaks,
    pub by_step: Option<ByStep>,
}

/// What a summary has beyond the figures of the report.
#[derive(Debug, Clone, Copy)]
pub struct Detail {
    /// The text of each site's line, from the files that the trace names.
    pub code: bool,
    /// Some figures of each step, for [`crate::Run::heat`].
    pub steps: bool,
}

impl Default for Detail {
    fn default() -> Self {
        Self { code: true, steps: false }
    }
}

/// What the analyses of a trace's devices share, and what they add to.
struct Work<'a> {
    sites: Sites<'a>,
    meanings: Meanings<'a>,
    findings: Vec<Finding>,
    notes: Vec<String>,
}

impl Summary {
    /// The device to look at first.
    pub(crate) fn lead(&self) -> Option<&DeviceSummary> {
        self.devices.iter().max_by_key(|it| it.report.urgency())
    }

    /// Analyses a trace.
    pub fn of(trace: &Trace, detail: Detail) -> Self {
        let (sites, meanings) = (Sites::new(trace, detail.code), Meanings::new(trace));
        let mut work = Work { sites, meanings, findings: host::find(trace), notes: Vec::new() };
        let views: Vec<_> =
            trace.devices.iter().map(|it| View::new(trace, it, &mut work.meanings)).collect();
        let mut devices: Vec<_> = views.iter().map(|view| work.device(view, detail)).collect();
        devices.sort_by_key(|it| it.report.device_type == "cpu");
        let gaps = match trace.capture() {
            None => Gaps::of_snapshot(trace),
            Some(info) => Gaps::of_capture(trace, info, || {
                let view = views.iter().max_by_key(|view| view.scan.end.1.requested)?;
                let (moment, usage) = view.scan.end;
                let live = view.live_at(moment.ordinal(view.history), &mut work.meanings);
                let holders = holders::by_line(&live, Some(usage.requested), &mut work.sites);
                Some((usage.requested, holders.into_iter().next()))
            }),
        };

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
        Self {
            file,
            devices,
            findings: [work.findings, gaps.findings].concat(),
            notes: [gaps.notes, work.notes].concat(),
            ending_note: gaps.ending_note,
            pauses: Pauses::of(trace),
            end: ProcessEnd::of(trace),
        }
    }
}

/// The name and the index in `dp=3/4`. An axis of one place says nothing.
fn axis(text: &str) -> Option<(String, u32)> {
    let (name, place) = text.rsplit_once('=')?;
    let (index, _) = place.split_once('/').filter(|it| it.1 != "1")?;
    Some((name.to_owned(), index.parse().ok()?))
}

fn pid(trace: &Trace) -> Option<u32> {
    trace.capture().map(|it| it.metadata.pid).filter(|&pid| pid != 0)
}

impl Work<'_> {
    fn device(&mut self, view: &View<'_>, detail: Detail) -> DeviceSummary {
        let Self { sites, meanings, findings, notes } = self;
        let View { trace, history, scan, .. } = view;
        let ((highest, highest_bytes), earlier_findings) = (scan.highest, findings.len());
        if highest_bytes < scan.peak.requested {
            notes.push(format!(
                "The events at the peak of {} are missing, so the holders shown are those of the \
                 highest point that is left, {}.",
                history.device,
                size::format(highest_bytes),
            ));
        }
        if !meanings.has_stacks && trace.capture().is_none() && history.event_count() > 0 {
            notes.push(
                "The history has no Python stacks, so nothing has a site. To record them, give \
                _record_memory_history() stacks=\"python\", or start the job with `memgauge run`."
                    .into(),
            );
        }
        let (last_oom, oom_finding) =
            scan.last_oom.map(|it| oom::judge(view, it, sites, meanings)).unzip();
        let (headroom_bytes, cycles) = (headroom(view), cycles::find(view, sites, meanings));
        let leaks = leaks::find(view, headroom_bytes, &cycles.stacks, meanings.has_stacks, sites);
        let retries = retries::find(view, sites, meanings);
        let advice = advice::find(view, last_oom.as_ref(), retries.is_some());
        findings.extend(oom_finding.map(|mut finding| {
            advice.iter().for_each(|it| finding.message += &format!(" {}", it.message));
            finding
        }));
        findings.extend(leaks.leaks.iter().take(LEAK_FINDINGS).map(Leak::finding));
        findings.extend(cycles.findings);
        findings.extend(retries);
        findings[earlier_findings..].iter_mut().for_each(|it| it.device = Some(history.device));
        notes.extend(cycles.note);

        let live = view.live_at(highest.ordinal(history), meanings);
        let [kinds, modules, phases] = [Grouping::Kind, Grouping::Module, Grouping::Phase]
            .map(|by| holders::by_name(&live, highest_bytes, by, sites));
        let mut report = DeviceReport {
            name: trace.fact(Some(history.device), fact::NAME).map(str::to_owned),
            capacity_bytes: view.capacity(),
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
            headroom_bytes,
            peak_step: highest
                .step(history, &trace.steps)
                .filter(|_| highest_bytes == scan.peak.requested),
            final_requested_bytes: scan.end.1.requested,
            final_reserved_bytes: scan.end.1.reserved,
            ooms: scan.ooms,
            last_oom,
            advice,
            timeline: scan.timeline.clone(),
            holders: holders::by_line(&live, Some(highest_bytes), sites),
            kinds,
            kinds_inferred: view.infers_kinds(),
        };
        report.fit = fit(view, &report, meanings);
        DeviceSummary {
            report,
            modules,
            phases,
            leaks,
            by_step: detail.steps.then(|| ByStep::of(view)),
        }
    }
}

/// On the CPU it is what the host had left at the last step.
fn headroom(view: &View<'_>) -> Option<u64> {
    let of_host = |name| view.trace.steps.series(None, name)?.values.last().copied();
    if !view.history.device.caches() {
        return Some(of_host(stat::HOST_LIMIT)?.saturating_sub(of_host(stat::HOST_USED)?));
    }
    let by_capacity = || Some(view.capacity()?.saturating_sub(view.overhead().unwrap_or(0)));
    Some(view.latest(stat::LIMIT).or_else(by_capacity)?.saturating_sub(view.scan.peak.reserved))
}

/// Whether a job that did not run out of memory fits depends on all of its processes, so the run
/// fills that in.
fn fit(view: &View<'_>, report: &DeviceReport, meanings: &mut Meanings<'_>) -> Option<Fit> {
    let (capacity, overhead_bytes) =
        view.capacity().zip(view.overhead()).filter(|_| report.simulated)?;
    let spare_bytes =
        capacity.saturating_sub(overhead_bytes).saturating_sub(report.peak_reserved_bytes);
    let mut phases = view.lives.iter().map(|life| meanings.of(life.stack).phase);
    let saw_forward_pass =
        report.steps > 0 || phases.any(|it| matches!(it, Phase::Forward | Phase::Backward));
    let fits = report.fatal_oom().map(|_| false);
    Some(Fit { fits, overhead_bytes, spare_bytes, saw_forward_pass })
}
