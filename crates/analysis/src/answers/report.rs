//! The answer of `memgauge report`.

use std::collections::BTreeMap;
use std::sync::Arc;

use memgauge_trace::{Device, Interner, Margin};
use serde::Serialize;

use super::SCHEMA;
use super::advise::Cure;
use super::causes::Cause;
use super::logs::LoggedOom;
use super::run::{Run, Unreadable};
use crate::cures::CacheCure;
use crate::detect::Evidence;
use crate::detect::caveats::Caveat;
use crate::detect::guesses::Guesses;
use crate::detect::out_of_memory::{OomCause, OutOfMemory};
use crate::index::block_facts::BlockFacts;
use crate::index::gc_pauses::GcPauses;
use crate::index::holders::{self, Holder};
use crate::index::outcome::Outcome;
use crate::index::site::Site;
use crate::messages;

/// How many holders a report lists for each device. `peak` lists them all.
const REPORTED_HOLDERS: usize = 20;

/// What `memgauge report` says.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Report {
    /// [`SCHEMA`].
    pub schema: u32,
    /// How the job ended.
    pub outcome: Outcome,
    /// The outcome in words, with any ranks that are missing. Snapshots have none.
    pub outcome_message: Option<String>,
    /// The devices that had memory, by rank. Within a rank, the CPU comes last.
    pub devices: Vec<DeviceReport>,
    /// What went wrong.
    pub findings: Vec<Finding>,
    /// What Python's garbage collector cost, if a capture has two steps or more.
    pub gc: Option<GcPauses>,
    /// What else bears on the figures.
    pub notes: Vec<String>,
    /// The notes, without those that repeat the outcome or a dry run's verdict.
    #[serde(skip)]
    pub other_notes: Vec<String>,
    /// The files that were read.
    pub files: Vec<FileReport>,
    /// The out-of-memory messages in the files that are logs.
    pub logs: Vec<LoggedOom>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
}

impl Report {
    /// A line for each unreadable file, followed by the notes.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let unreadable =
            self.unreadable.iter().map(|file| format!("{}: {}", file.path, file.message));
        unreadable.chain(self.other_notes.iter().cloned())
    }
}

/// One device of one process.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DeviceReport {
    /// The device.
    #[serde(skip)]
    pub device: Device,
    /// The rank of the process.
    pub rank: u32,
    /// The process id, which only a capture has.
    pub pid: Option<u32>,
    /// `cpu`, `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// Whether the device was simulated.
    pub simulated: bool,
    /// The device's product name, if the capture has it.
    pub name: Option<String>,
    /// The device's size, if the capture has it.
    pub capacity_bytes: Option<u64>,
    /// The verdict of a dry run.
    pub fit: Option<Fit>,
    /// The number of finished steps.
    pub steps: u64,
    /// The number of events in the device's history.
    pub events: u64,
    /// The most that tensors asked for at once.
    pub peak_requested_bytes: u64,
    /// The most that the allocator held at once.
    pub peak_reserved_bytes: u64,
    /// How much more the allocator could have held, if that is known.
    pub headroom_bytes: Option<u64>,
    /// The step of the requested peak. `steps + 1` means after the last finished step.
    pub peak_step: Option<u64>,
    /// Whether the peak is in a loop of inference, such as an evaluation between two steps.
    #[serde(skip)]
    pub peaks_in_inference: bool,
    /// The requested bytes when the history ends.
    pub final_requested_bytes: u64,
    /// The reserved bytes when the history ends.
    pub final_reserved_bytes: u64,
    /// The number of failed requests, among the events that were kept.
    pub ooms: u64,
    /// The last failed request.
    pub last_oom: Option<Oom>,
    /// After a fatal failure, the cure to try first. `advise` lists them all.
    pub best_cure: Option<Cure>,
    /// What the peak could do without, largest first. After a fatal failure, `last_oom` has the causes.
    pub causes: Vec<Cause>,
    /// A note on the first of those, unless a finding has it.
    #[serde(skip)]
    pub possible_saving: Option<String>,
    /// What to do about memory that is reserved but unused.
    pub advice: Vec<Advice>,
    /// The most requested bytes in each equal share of the events, where that is known.
    pub timeline: Vec<Option<u64>>,
    /// The same within the step, or the iteration of a loop, that has the peak.
    pub peak_timeline: Vec<u64>,
    /// The peak of each step, or the highest in each equal share of the steps if there are many.
    pub step_peaks: Vec<u64>,
    /// Whether the job has no steps, so that those are the peaks of the iterations of its loop.
    #[serde(skip)]
    pub steps_are_iterations: bool,
    /// The loops that call a model with no backward pass, the longest first.
    pub loops: Vec<Loop>,
    /// The largest holders at the requested peak.
    pub holders: Vec<Holder>,
    /// The same peak, by kind.
    pub kinds: Vec<Holder>,
    /// Whether all kinds are inferred from stacks and lifetimes, as the job's objects were not seen.
    pub kinds_inferred: bool,
}

impl DeviceReport {
    /// The failed request that ended the job, if there is one.
    pub fn fatal_oom(&self) -> Option<&Oom> {
        self.last_oom.as_ref().filter(|oom| !oom.survived)
    }

    /// The advice that no finding and no cause repeats.
    pub fn separate_advice(&self) -> impl Iterator<Item = &Advice> {
        let is_fragmented = self.last_oom.iter().any(|oom| oom.typed_cause == OomCause::Fragmented);
        let is_stranded = self.advice.iter().any(|advice| advice.stream.is_some());
        self.advice.iter().filter(move |advice| match advice.setting {
            _ if self.has_much_room() => false,
            Some(_) => !is_fragmented,
            None => !is_stranded,
        })
    }

    /// A job that leaves half of its device free, and never fails, has no need to save memory.
    pub fn has_much_room(&self) -> bool {
        let room = self.headroom_bytes.unwrap_or(0);
        self.last_oom.is_none() && room > self.peak_reserved_bytes
    }

    /// Whether the device is anything other than the CPU.
    pub fn is_accelerator(&self) -> bool {
        self.device.has_caching_allocator()
    }

    /// The device with the highest urgency is the one to look at first.
    pub fn urgency(&self) -> impl Ord + use<> {
        let ran_out = self.fatal_oom().is_some();
        let is_open = self.fit.as_ref().is_some_and(Fit::is_open);
        let needed = self.fit.as_ref().and_then(|fit| fit.needed_bytes.or(fit.needed_at_least));
        // A certain failure comes before a doubtful one, and a doubtful fit before a certain one.
        (ran_out, ran_out != is_open, self.is_accelerator(), needed, self.peak_requested_bytes)
    }

    fn abridged(&self) -> Self {
        let mut device = self.clone();
        holders::abridge(&mut device.holders, REPORTED_HOLDERS);
        device.kinds.iter_mut().for_each(|kind| kind.inside.clear());
        if let Some(oom) = &mut device.last_oom {
            holders::abridge(&mut oom.holders, REPORTED_HOLDERS);
            holders::abridge(&mut oom.culprits, REPORTED_HOLDERS);
        }
        device
    }
}

/// A loop of evaluation, inference or generation. Its iterations are not steps.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Loop {
    /// The line that calls the model.
    pub site: Option<Site>,
    /// The class of the module that it calls. A loop that replays a CUDA graph has none.
    pub module: Option<String>,
    /// How often it has called the model.
    pub iterations: u64,
    /// Whether the calls built autograd graphs.
    pub autograd: bool,
    /// `train` or `eval`, if the module's mode is known.
    pub mode: Option<&'static str>,
}

/// Whether a job fits on a simulated device.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Fit {
    /// It is `None` unless the job ran out of memory, or is known to have run to its end. It is also
    /// `None` if the answer depends on a value that the dry run had to guess, or if the capacity lies
    /// between the least and the most that the job needs.
    pub fits: Option<bool>,
    /// What was allowed for the CUDA context and NCCL.
    pub overhead_bytes: u64,
    /// The capacity, minus the overhead and the reserved peak.
    pub spare_bytes: u64,
    /// The smallest device on which the job runs, including the overhead. If the job does not fit, it
    /// comes from a second run with no limit, and is `None` if that run did not reach its end.
    pub needed_bytes: Option<u64>,
    /// The least that a real GPU needs, given what the dry run had to estimate.
    pub min_needed_bytes: Option<u64>,
    /// The most that it needs.
    pub max_needed_bytes: Option<u64>,
    /// The version of PyTorch that the verdict holds for.
    pub torch_version: Option<String>,
    /// How far estimates leave the need open.
    #[serde(skip)]
    pub(crate) margin: Margin,
    /// Whether the capacity lies within that margin.
    #[serde(skip)]
    pub(crate) depends_on_estimate: bool,
    /// What that second run had needed when it was cut short.
    #[serde(skip)]
    pub needed_at_least: Option<u64>,
    /// Whether the job took a step, called a module or ran a backward pass on the device.
    #[serde(skip)]
    pub saw_forward_pass: bool,
    /// The values that the dry run had to guess.
    #[serde(skip)]
    pub(crate) guesses: Guesses,
}

/// A request that failed.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Oom {
    /// The size of the request.
    pub bytes: u64,
    /// What the device had free, if it is an accelerator.
    pub device_free_bytes: Option<u64>,
    /// The step in which the request failed.
    pub step: Option<u64>,
    /// The line that made the request.
    pub site: Option<Site>,
    /// The phase in which the request failed.
    pub phase: &'static str,
    /// The shape, the layer and the forward line of the request.
    pub request: BlockFacts,
    /// Whether the job went on to finish a step.
    pub survived: bool,
    /// The allocator's state: one of the `oom_` kinds of finding.
    pub cause: &'static str,
    /// The same cause, for code to match on.
    #[serde(skip)]
    pub typed_cause: OomCause,
    /// The request and the allocator's state, in words.
    pub message: String,
    /// What the user can change, largest first.
    pub causes: Vec<Cause>,
    /// Whether the request was part of a loop of inference.
    #[serde(skip)]
    pub is_in_inference: bool,
    /// The requested bytes at the failure.
    pub requested_bytes: u64,
    /// The reserved bytes at the failure.
    pub reserved_bytes: u64,
    /// The largest holders at the failure.
    pub holders: Vec<Holder>,
    /// The sites that keep free space from being released, or those whose frees are pending.
    pub culprits: Vec<Holder>,
}

impl Oom {
    pub(super) fn new(failure: &OutOfMemory, cures: &[CacheCure]) -> Self {
        Self {
            bytes: failure.memory.request,
            device_free_bytes: failure
                .device
                .has_caching_allocator()
                .then_some(failure.memory.device_free),
            step: failure.step,
            site: failure.requester.clone(),
            phase: failure.phase.name(),
            request: failure.request.clone(),
            survived: failure.survived,
            cause: failure.cause.name(),
            typed_cause: failure.cause,
            message: messages::out_of_memory::explanation(failure),
            causes: failure.causes.iter().map(|cause| Cause::new(cause, cures)).collect(),
            is_in_inference: failure.is_in_inference,
            requested_bytes: failure.memory.requested,
            reserved_bytes: failure.memory.reserved,
            holders: failure.holders.clone(),
            culprits: failure.culprits.clone(),
        }
    }
}

/// Something to change.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Advice {
    /// A value for the allocator's environment variable, under which the run has been replayed.
    pub setting: Option<String>,
    /// A stream on which cache is stranded.
    pub stream: Option<u64>,
    /// What the setting saves, or what is stranded.
    pub bytes: Option<u64>,
    /// The advice in words.
    pub message: String,
}

impl Advice {
    pub(super) fn new(cure: &CacheCure) -> Self {
        let (stream, bytes) = match cure {
            CacheCure::StrandedCache { stream, cause } => (Some(*stream), Some(cause.bytes)),
            CacheCure::AllocatorSettings(verdict) => {
                (None, verdict.recommendation().map(|it| it.saved_bytes()))
            }
            CacheCure::FittingSetting { .. } => (None, None),
        };
        let setting = cure.setting().map(str::to_owned);
        Self { setting, stream, bytes, message: messages::cures::describe(cure) }
    }
}

/// Something that went wrong.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Finding {
    /// The kind of problem, such as `leak`.
    pub kind: &'static str,
    /// The rank that has the problem.
    pub rank: u32,
    /// The memory concerned, if any.
    pub bytes: Option<u64>,
    /// The line concerned, if any.
    pub site: Option<Site>,
    /// The finding in words.
    pub message: String,
    /// The figures behind the message.
    #[serde(skip)]
    pub evidence: Arc<Evidence>,
    /// The index of the file among the run's, if the finding is about one file.
    #[serde(skip)]
    pub file: Option<usize>,
    /// The device, if the finding is about one device.
    #[serde(skip)]
    pub device: Option<Device>,
}

impl Finding {
    /// The run fills in the file and its rank.
    pub(super) fn new(evidence: Evidence, device: Option<Device>, cures: &[CacheCure]) -> Self {
        Self {
            kind: evidence.kind(),
            rank: evidence.rank().unwrap_or(0),
            bytes: evidence.bytes(),
            site: evidence.site().cloned(),
            message: messages::findings::describe(&evidence, cures),
            evidence: evidence.into(),
            file: None,
            device,
        }
    }
}

/// A file that was read.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct FileReport {
    /// The file's path.
    pub path: String,
    /// The rank that the file is from.
    pub rank: u32,
    /// `capture` or `snapshot`.
    pub kind: &'static str,
    /// The script or module that was run. Only a capture has it.
    pub program: Option<String>,
    /// The machine's name. Only a capture has it.
    pub host: Option<String>,
    /// The process id. Only a capture has it.
    pub pid: Option<u32>,
    /// The rank's index on each named axis of the device mesh, if the capture has that.
    pub mesh: BTreeMap<String, u32>,
}

impl FileReport {
    /// The last part of the path.
    pub fn name(&self) -> &str {
        self.path.rsplit(['/', '\\']).next().unwrap_or_default()
    }

    /// The rank's pipeline stage, if that is known.
    pub fn stage(&self) -> Option<u32> {
        ["pp", "pipeline", "pipe"].iter().find_map(|axis| self.mesh.get(*axis).copied())
    }
}

impl Run {
    /// The answer of `memgauge report`.
    pub fn report(&self) -> Report {
        let mut fits = self.devices().filter_map(|device| device.fit.as_ref()).peekable();
        let only_set_up = fits.peek().is_some()
            && fits.all(|fit| fit.fits == Some(true) && !fit.saw_forward_pass);
        let set_up_note = only_set_up.then(|| messages::headlines::NO_FORWARD_PASS.to_owned());
        let ran_out_of_memory = self.devices().any(|device| device.fatal_oom().is_some());
        Report {
            schema: SCHEMA,
            outcome: self.end.outcome,
            outcome_message: messages::outcome::of_job_under_headline(&self.end, ran_out_of_memory),
            devices: self.devices().map(DeviceReport::abridged).collect(),
            findings: self.findings.clone(),
            gc: self.gc.clone(),
            notes: set_up_note
                .into_iter()
                .chain(self.guess_note())
                .chain(self.notes(|_| true))
                .collect(),
            other_notes: self.notes(|caveat| !matches!(caveat, Caveat::ProcessEnded(_))),
            files: self.files().cloned().collect(),
            logs: self.logs.clone(),
            unreadable: self.unreadable_except_logs(),
        }
    }

    /// The files that not even a report can read.
    pub fn unreadable_except_logs(&self) -> Vec<Unreadable> {
        let is_no_log = |file: &&Unreadable| self.logs.iter().all(|log| log.path != file.path);
        self.unreadable.iter().filter(is_no_log).cloned().collect()
    }

    /// Gives each note once. A note that holds for only some ranks starts with those.
    fn notes(&self, is_wanted: impl Fn(&Caveat) -> bool) -> Vec<String> {
        let (mut notes, mut ranks) = (Interner::<String>::default(), Vec::<Vec<u32>>::new());
        for summary in &self.summaries {
            let caveats = summary.caveats.iter().filter(|caveat| is_wanted(caveat));
            for note in caveats.filter_map(messages::caveats::describe) {
                let (row, _) = notes.insert_full(note);
                ranks.resize(notes.len(), Vec::new());
                ranks[row].push(summary.file.rank);
            }
        }
        let shown = notes.iter().zip(&ranks).map(|(note, ranks)| {
            let holds_for_all = ranks.len() == self.summaries.len();
            messages::caveats::for_ranks(if holds_for_all { &[] } else { ranks }, note)
        });
        let earlier = messages::caveats::earlier_runs(&self.earlier);
        self.launch_notes
            .iter()
            .cloned()
            .chain(self.played_ranks())
            .chain(shown)
            .chain(self.harmless_growth())
            .chain(earlier)
            .collect()
    }
}
