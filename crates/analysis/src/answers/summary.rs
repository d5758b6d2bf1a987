//! Reduces one trace to all that the commands say about it, so that its events can be dropped.

use memgauge_trace::{Trace, fact};

use super::advise::best_cure;
use super::causes::Cause;
use super::dry_run::is_tight;
use super::heat::StepFigures;
use super::leaks::DeviceLeaks;
use super::report::{Advice, DeviceReport, FileReport, Finding, Fit, Loop, Oom};
use crate::cures::{self, CacheCure, allocator_settings};
use crate::detect::Evidence;
use crate::detect::caveats::{self, Caveat};
use crate::detect::estimates;
use crate::detect::guesses::Guesses;
use crate::index::device::{DeviceIndex, ProcessIndex, StackIndex};
use crate::index::gc_pauses::ProcessPauses;
use crate::index::holders::{self, Grouping, Holder};
use crate::index::outcome::ProcessEnd;
use crate::index::{calls, profile};
use crate::messages;

/// The most findings of one kind that a device gets. One leaked graph can have many more sites.
const MAX_FINDINGS_OF_A_KIND: usize = 10;

/// All that the commands say about one process. The run fills in its rank and its path.
#[derive(Debug, Clone)]
pub struct Summary {
    pub(super) file: FileReport,
    pub(super) devices: Vec<DeviceSummary>,
    pub(super) findings: Vec<Finding>,
    pub(super) caveats: Vec<Caveat>,
    pub(super) pauses: Option<ProcessPauses>,
    /// It is `None` for a snapshot.
    pub(super) end: Option<ProcessEnd>,
    pub(super) is_control_rank: bool,
}

#[derive(Debug, Clone)]
pub(super) struct DeviceSummary {
    /// This report has every holder at the peak.
    pub report: DeviceReport,
    pub modules: Vec<Holder>,
    pub layers: Vec<Holder>,
    pub folded_layers: Vec<Holder>,
    pub tensors: Vec<Holder>,
    pub phases: Vec<Holder>,
    pub leaks: DeviceLeaks,
    pub by_step: Option<StepFigures>,
}

/// What a summary has beyond the figures of the report.
#[derive(Debug, Clone, Copy)]
pub struct Detail {
    /// The text of each site's line, read from the source files that the trace names.
    pub code: bool,
    /// The figures of each step that a heat map needs.
    pub steps: bool,
    /// The smallest device for a dry run that has room to spare. Finding it takes many replays.
    pub smallest_device: bool,
}

impl Detail {
    /// What the viewer and the exports show.
    pub const PICTURES: Self = Self { code: true, steps: true, smallest_device: false };
}

impl Default for Detail {
    fn default() -> Self {
        Self { code: true, steps: false, smallest_device: true }
    }
}

impl Summary {
    /// Indexes a trace, and runs every detector and cure on it.
    pub fn of(trace: &Trace, detail: Detail) -> Self {
        let stacks = StackIndex::new(trace, detail.code);
        Self::of_index(&ProcessIndex::new(&stacks), detail)
    }

    pub(crate) fn of_index(process: &ProcessIndex<'_>, detail: Detail) -> Self {
        let trace = process.trace;
        let of_process = Evidence::on_process(process).into_iter();
        let mut findings: Vec<_> = of_process.map(|found| Finding::new(found, None, &[])).collect();
        let mut devices = Vec::new();
        for index in &process.devices {
            let evidence = Evidence::on_device(index);
            let cures = cures::find(index, &evidence);
            devices.push(DeviceSummary::of(index, &evidence, &cures, detail));
            let mut evidence = evidence;
            evidence.retain(Evidence::is_finding);
            let kinds = evidence.chunk_by(|a, b| a.kind() == b.kind());
            let reported = kinds.flat_map(|same| same.iter().take(MAX_FINDINGS_OF_A_KIND)).cloned();
            findings
                .extend(reported.map(|found| Finding::new(found, Some(index.device()), &cures)));
        }
        devices.sort_by_key(|device| !device.report.is_accelerator());
        Self {
            file: file_report(trace),
            devices,
            findings,
            caveats: caveats::of(process),
            pauses: ProcessPauses::of(trace),
            end: ProcessEnd::of(trace),
            is_control_rank: trace.fact(None, fact::CONTROL_RANK) == Some("1"),
        }
    }

    /// Adds the steps and the peaks that a running job has had since this summary was made.
    pub fn add_latest_steps(&mut self, trace: &Trace) {
        self.end = ProcessEnd::of(trace);
        for DeviceSummary { report, by_step, .. } in &mut self.devices {
            by_step.iter_mut().for_each(|figures| figures.add_recorded(trace, report.device));
            let history = trace.devices.iter().find(|history| history.device == report.device);
            let peak = history.map(|history| history.earlier.peak).unwrap_or_default();
            report.steps = report.steps.max(trace.steps.count());
            report.peak_reserved_bytes = report.peak_reserved_bytes.max(peak.reserved);
            if peak.requested > report.peak_requested_bytes {
                (report.peak_requested_bytes, report.peak_step) = (peak.requested, None);
            }
        }
    }

    /// The device to look at first.
    pub(super) fn lead(&self) -> Option<&DeviceSummary> {
        self.devices.iter().max_by_key(|device| device.report.urgency())
    }
}

impl DeviceSummary {
    fn of(
        index: &DeviceIndex<'_>,
        evidence: &[Evidence],
        cures: &[CacheCure],
        detail: Detail,
    ) -> Self {
        let (DeviceIndex { trace, history, usage, .. }, device) = (index, index.device());
        let live = index.live_at(usage.highest.moment(history));
        let [layers, folded_layers] = [false, true]
            .map(|folds| holders::by_layer(&live, usage.highest_bytes, folds, index.sites));
        let [kinds, modules, tensors, phases] =
            [Grouping::Kind, Grouping::Module, Grouping::Tensor, Grouping::Phase]
                .map(|by| holders::by_name(&live, usage.highest_bytes, by, index.sites));
        let peak_was_kept = usage.highest_bytes == usage.peak.requested;
        let causes = evidence.iter().filter_map(|found| match found {
            Evidence::Cause(cause) => Some(cause),
            _ => None,
        });
        let has_findings = evidence.iter().any(Evidence::is_finding);
        let report = DeviceReport {
            device,
            rank: 0,
            pid: pid(trace),
            device_type: device.kind.name(),
            device_index: device.index,
            simulated: history.simulated,
            name: trace.fact(Some(device), fact::NAME).map(str::to_owned),
            capacity_bytes: index.capacity(),
            fit: fit(index, detail),
            steps: index.step_count(),
            events: history.event_count(),
            peak_requested_bytes: usage.peak.requested,
            peak_reserved_bytes: usage.peak.reserved,
            headroom_bytes: index.headroom(),
            peak_step: usage.highest.step(history, &trace.steps).filter(|_| peak_was_kept),
            peaks_in_inference: index.is_in_inference(usage.highest.moment(history)),
            final_requested_bytes: usage.at_end.requested,
            final_reserved_bytes: usage.at_end.reserved,
            ooms: usage.failures.len() as u64,
            last_oom: evidence.iter().find_map(|found| match found {
                Evidence::OutOfMemory(failure) => Some(Oom::new(failure, cures)),
                _ => None,
            }),
            best_cure: index.fatal_failure().and_then(|_| best_cure(trace, device, detail.code)),
            possible_saving: causes
                .clone()
                .find(|cause| !has_findings && !cause.is_growing())
                .map(messages::causes::possible_saving),
            causes: causes.map(|cause| Cause::new(cause, cures)).collect(),
            advice: cures.iter().map(Advice::new).collect(),
            timeline: usage.timeline.clone(),
            peak_timeline: profile::around_peak(index),
            step_peaks: profile::step_peaks(index),
            steps_are_iterations: index.steps.are_iterations,
            loops: loops(index),
            holders: holders::by_line(&live, Some(usage.highest_bytes), index.sites),
            kinds,
            kinds_inferred: index.infers_kinds(),
        };
        let by_step = detail.steps.then(|| StepFigures::of(index));
        Self {
            report,
            modules,
            layers,
            folded_layers,
            tensors,
            phases,
            leaks: DeviceLeaks::of(index, evidence),
            by_step,
        }
    }
}

fn loops(index: &DeviceIndex<'_>) -> Vec<Loop> {
    let loops = index.calls.loops().into_iter().take(MAX_FINDINGS_OF_A_KIND).map(|found| Loop {
        site: index.sites.site(found.stack),
        module: found.module.and_then(|module| Some(index.layers.get(&module)?.class.clone())),
        iterations: found.iterations,
        autograd: found.flags.uses_autograd(),
        mode: calls::mode(found.flags),
    });
    loops.collect()
}

/// If the device did not run out of memory, the verdict depends on how all processes ended, so the
/// run fills it in.
fn fit(index: &DeviceIndex<'_>, detail: Detail) -> Option<Fit> {
    let (capacity, overhead_bytes) =
        index.capacity().zip(index.overhead()).filter(|_| index.history.simulated)?;
    let rerun = |is_complete| {
        index.rerun().filter(|it| it.is_complete == is_complete).map(|it| it.needed_bytes)
    };
    let reserved = index.usage.peak.reserved.saturating_add(overhead_bytes);
    let margin = match index.fatal_failure() {
        Some(_) => index.rerun().map(|it| it.margin.clone()).unwrap_or_default(),
        None => estimates::margin(index),
    };
    let has_room = !is_tight(reserved.saturating_add(margin.more_bytes), capacity);
    Some(Fit {
        fits: index.fatal_failure().map(|_| false),
        needed_bytes: match index.fatal_failure() {
            Some(_) => rerun(true),
            None if has_room && !detail.smallest_device => None,
            None => {
                Some(allocator_settings::needed_capacity(index).unwrap_or(reserved).min(reserved))
            }
        },
        min_needed_bytes: None,
        max_needed_bytes: None,
        torch_version: index
            .trace
            .capture()
            .map(|it| it.metadata.torch.clone())
            .filter(|it| !it.is_empty()),
        margin,
        depends_on_estimate: false,
        needed_at_least: rerun(false),
        guesses: Guesses::of(index),
        overhead_bytes,
        spare_bytes: capacity
            .saturating_sub(overhead_bytes)
            .saturating_sub(index.usage.peak.reserved),
        saw_forward_pass: index.trace.steps.count() > 0 || index.ran_a_model(),
    })
}

fn file_report(trace: &Trace) -> FileReport {
    let metadata = trace.capture().map(|capture| &capture.metadata);
    let non_empty = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let mesh = trace.fact(None, fact::MESH).unwrap_or_default();
    FileReport {
        path: String::new(),
        rank: 0,
        kind: if metadata.is_some() { "capture" } else { "snapshot" },
        program: metadata.and_then(|metadata| non_empty(&metadata.program)),
        host: metadata.and_then(|metadata| non_empty(&metadata.host)),
        pid: pid(trace),
        mesh: mesh.split(' ').filter_map(mesh_axis).collect(),
    }
}

/// Reads the name and the index from text like `dp=3/4`. An axis of size 1 is left out.
fn mesh_axis(text: &str) -> Option<(String, u32)> {
    let (name, position) = text.rsplit_once('=')?;
    let (index, _) = position.split_once('/').filter(|&(_, size)| size != "1")?;
    Some((name.to_owned(), index.parse().ok()?))
}

fn pid(trace: &Trace) -> Option<u32> {
    trace.capture().map(|capture| capture.metadata.pid).filter(|&pid| pid != 0)
}
