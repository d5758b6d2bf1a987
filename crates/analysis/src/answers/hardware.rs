//! The answer of `doctor --hardware`: how a recording and a dry run compare with a real GPU.

use memgauge_trace::{Action, DeviceKind, DeviceTrace, Event, FrameKind, Trace};
use serde::{Deserialize, Serialize};

use super::report::DeviceReport;
use crate::messages;

/// A dry run's peak of tensors may be off by this share. It is the target for published figures too.
const TOLERANCE: f64 = 0.02;

/// The results of all jobs.
#[derive(Debug, Serialize)]
pub struct HardwareCheck {
    /// Whether no job failed or differed.
    pub passed: bool,
    /// The machine, and what recording costs on it.
    #[serde(flatten)]
    pub machine: Machine,
    /// The memory for the CUDA context that a dry run with `--gpu` allows, if it knows the GPU.
    pub allowed_context_bytes: Option<u64>,
    /// The capacity that such a dry run assumes.
    pub assumed_capacity_bytes: Option<u64>,
    /// One result for each job.
    pub jobs: Vec<JobCheck>,
}

/// What a job measures while it has the GPU to itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The GPU's name.
    pub gpu: String,
    /// The number of GPUs.
    pub devices: u32,
    /// Whether the GPU is memgauge's simulated one.
    pub simulated: bool,
    /// The version of torch.
    pub torch: String,
    /// The version of cuDNN.
    pub cudnn: Option<u32>,
    /// The memory of the GPU.
    pub capacity_bytes: u64,
    /// The memory in use outside PyTorch's allocator after some steps, including other processes'.
    pub context_bytes: u64,
    /// The median time of a step with no recorder.
    pub step_us: u64,
    /// The same with memgauge's recorder.
    pub recorded_step_us: u64,
    /// The same with PyTorch's own.
    pub torch_history_step_us: u64,
}

/// One job, run for real and dry.
#[derive(Debug, Default, Serialize)]
pub struct JobCheck {
    /// The job's name.
    pub name: String,
    /// It is `None` if the job was skipped.
    pub passed: Option<bool>,
    /// How many events were compared with PyTorch's history.
    pub events: u64,
    /// The first event in which the recording differs from that history.
    pub mismatch: Option<String>,
    /// The peaks of the real run.
    pub real: Option<Peaks>,
    /// The peaks of the dry run.
    pub dry: Option<Peaks>,
    /// Whether the dry run's peak of tensors is close, or the real one lies in the range that it gave.
    pub is_close: Option<bool>,
    /// Why the job has no result.
    pub error: Option<String>,
}

/// The peaks of one device.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Peaks {
    /// The most that tensors asked for.
    pub peak_requested_bytes: u64,
    /// The most that the allocator held.
    pub peak_reserved_bytes: u64,
}

impl Peaks {
    /// The peaks in a report.
    pub fn of(device: &DeviceReport) -> Self {
        let &DeviceReport { peak_requested_bytes, peak_reserved_bytes, .. } = device;
        Self { peak_requested_bytes, peak_reserved_bytes }
    }
}

impl JobCheck {
    /// Compares one process's capture with the snapshot that PyTorch took just before its end.
    pub fn compare_events(&mut self, capture: &Trace, snapshot: &Trace) {
        let theirs = || snapshot.devices.iter().filter(|it| it.event_count() > 0);
        for history in theirs() {
            let same_device = |it: &&DeviceTrace| {
                it.device.kind == DeviceKind::Cuda && it.device.index == history.device.index
            };
            let mut ours =
                capture.devices.iter().filter(same_device).flat_map(|it| entries(capture, it));
            for (number, expected) in (1..).zip(entries(snapshot, history)) {
                let found = ours.next();
                if !found.as_ref().is_some_and(|found| found.agrees_with(&expected)) {
                    let [found, expected] =
                        [found, Some(expected)].map(|it| it.map(|it| it.describe()));
                    self.mismatch
                        .get_or_insert(messages::hardware::mismatch(number, found, expected));
                    return;
                }
                self.events += 1;
            }
        }
    }

    /// Takes the dry run's result. The real peaks must be known.
    pub fn compare_peaks(&mut self, dry: &DeviceReport) {
        let margin = dry.fit.as_ref().map(|fit| fit.margin.clone()).unwrap_or_default();
        self.dry = Some(Peaks::of(dry));
        self.is_close = self.real.map(|real| {
            let [real, dry] =
                [real.peak_requested_bytes, dry.peak_requested_bytes].map(|it| it as f64);
            let slack = real * TOLERANCE;
            (dry - margin.less_bytes as f64 - slack..=dry + margin.more_bytes as f64 + slack)
                .contains(&real)
        });
    }

    /// Gives the verdict, once all that could be run has run.
    pub fn decide(&mut self) {
        let is_recorded_well = self.events > 0 && self.mismatch.is_none();
        self.passed = Some(is_recorded_well && self.error.is_none() && self.is_close == Some(true));
    }
}

/// What both recorders know of an event.
struct Entry<'a> {
    event: Event,
    stream: u64,
    /// The file and the line of the innermost Python frame.
    line: Option<(&'a str, u32)>,
}

impl Entry<'_> {
    /// PyTorch has no frames for the backward pass, and we have none for a free.
    fn agrees_with(&self, theirs: &Self) -> bool {
        let key = |it: &Self| (it.event.action, it.event.address, it.event.size, it.stream);
        let has_line = theirs.event.action == Action::Alloc && theirs.line.is_some();
        key(self) == key(theirs) && (!has_line || self.line == theirs.line)
    }

    fn describe(&self) -> String {
        messages::hardware::event(self.event, self.stream, self.line)
    }
}

fn entries<'a>(trace: &'a Trace, history: &'a DeviceTrace) -> impl Iterator<Item = Entry<'a>> {
    let events = history.stretches.iter().flat_map(|stretch| stretch.events.iter());
    events.filter(|event| event.action != Action::Snapshot).map(|event| {
        let frame = trace.stacks.frames(event.stack).find(|it| it.kind == FrameKind::Python);
        // Neither compiled code nor a dry run's own frames are kept as PyTorch saw them.
        let is_rewritten =
            |file: &str| file.contains("/memgauge/_dry_run/") || file.contains("inductor");
        let line = frame.map(|it| (it.file, it.line)).filter(|(file, _)| !is_rewritten(file));
        Entry { event, stream: trace.lanes.get(event.lane).stream, line }
    })
}
