//! The commands' answers. Field names are JSON keys, and are kept from release to release.

use std::collections::BTreeMap;

use memgauge_trace::Device;
use serde::Serialize;

use crate::{Advice, GcPauses, Grouping, Holder, Outcome, Site};

/// The version of the JSON. It changes only if a key changes its meaning, which is not planned.
pub const SCHEMA: u32 = 1;

/// What `memgauge report` says.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// [`SCHEMA`].
    pub schema: u32,
    /// How the job ended.
    pub outcome: Outcome,
    /// The same in words, with the ranks that are missing. Snapshots have none.
    pub outcome_message: Option<String>,
    /// The devices that had memory, by rank, and within a rank the CPU last.
    pub devices: Vec<DeviceReport>,
    /// What went wrong.
    pub findings: Vec<Finding>,
    /// What Python's collector cost, where a capture has two steps or more.
    pub gc: Option<GcPauses>,
    /// What else bears on the figures.
    pub notes: Vec<String>,
    /// The notes, without those that the outcome and a dry run's verdict say too.
    #[serde(skip)]
    pub other_notes: Vec<String>,
    /// The files that were read.
    pub files: Vec<FileReport>,
    /// The files that could not be.
    pub unreadable: Vec<Unreadable>,
}

impl Report {
    /// A sentence for each unreadable file, and then the notes.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let unreadable = self.unreadable.iter().map(|it| format!("{}: {}", it.path, it.message));
        unreadable.chain(self.other_notes.iter().cloned())
    }
}

/// One device of one process.
#[derive(Debug, Clone, Serialize)]
pub struct DeviceReport {
    /// The process's rank.
    pub rank: u32,
    /// Its process id, in a capture.
    pub pid: Option<u32>,
    /// `cpu`, `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// Whether it stood in for real hardware.
    pub simulated: bool,
    /// Its product name, where the capture has it.
    pub name: Option<String>,
    /// Its memory in all, where the capture has it.
    pub capacity_bytes: Option<u64>,
    /// The verdict of a dry run.
    pub fit: Option<Fit>,
    /// Finished steps.
    pub steps: u64,
    /// Entries of its trace.
    pub events: u64,
    /// The most that tensors asked for at once.
    pub peak_requested_bytes: u64,
    /// The most that the allocator held at once.
    pub peak_reserved_bytes: u64,
    /// What its allocator could have held beyond that, where it is known.
    pub headroom_bytes: Option<u64>,
    /// The step of the requested peak. One more than `steps` means after the last finished one.
    pub peak_step: Option<u64>,
    /// Requested bytes when the history ends.
    pub final_requested_bytes: u64,
    /// Reserved bytes when the history ends.
    pub final_reserved_bytes: u64,
    /// Failed requests among the events at hand.
    pub ooms: u64,
    /// The latest of them.
    pub last_oom: Option<Oom>,
    /// What to do about memory that is reserved and unused.
    pub advice: Vec<Advice>,
    /// The most requested bytes in each equal share of the events, where it is known.
    pub timeline: Vec<Option<u64>>,
    /// The largest holders at the requested peak.
    pub holders: Vec<Holder>,
    /// The same peak by kind.
    pub kinds: Vec<Holder>,
    /// Whether all kinds rest on stacks and lifetimes, as the job's own objects were not seen.
    pub kinds_inferred: bool,
}

impl DeviceReport {
    /// The failed request that the job did not get over, if there is one.
    pub fn fatal_oom(&self) -> Option<&Oom> {
        self.last_oom.as_ref().filter(|oom| !oom.survived)
    }

    /// The higher, the sooner to look at it.
    pub fn urgency(&self) -> (bool, bool, u64) {
        (self.fatal_oom().is_some(), self.device_type != "cpu", self.peak_requested_bytes)
    }

    /// As PyTorch writes it.
    pub fn device_name(&self) -> String {
        match self.device_type {
            "cpu" => "cpu".to_owned(),
            kind => format!("{kind}:{}", self.device_index),
        }
    }
}

/// Whether a job fits a simulated device.
#[derive(Debug, Clone, Serialize)]
pub struct Fit {
    /// `None` unless the job ran out of memory, or is known to have come through.
    pub fits: Option<bool>,
    /// What was allowed for the CUDA context and NCCL.
    pub overhead_bytes: u64,
    /// The capacity, less that and the reserved peak.
    pub spare_bytes: u64,
    /// False if the job took no step, called no module and ran no backward pass on the device.
    #[serde(skip)]
    pub saw_forward_pass: bool,
}

/// A request that failed.
#[derive(Debug, Clone, Serialize)]
pub struct Oom {
    /// What it asked for.
    pub bytes: u64,
    /// What the device had free, on an accelerator.
    pub device_free_bytes: Option<u64>,
    /// The step that it was in.
    pub step: Option<u64>,
    /// The code that asked.
    pub site: Option<Site>,
    /// Whether the job went on to finish a step.
    pub survived: bool,
    /// Why it failed: one of the `oom_` kinds.
    pub cause: FindingKind,
    /// The same in words, with the arithmetic.
    pub message: String,
    /// Requested bytes at the failure.
    pub requested_bytes: u64,
    /// Reserved bytes at the failure.
    pub reserved_bytes: u64,
    /// The largest holders at the failure.
    pub holders: Vec<Holder>,
    /// The sites that pin free memory, by the bytes pinned, or those whose frees are pending.
    pub culprits: Vec<Holder>,
}

impl Oom {
    /// Its cause in a few words.
    pub fn cause_in_words(&self) -> &'static str {
        match self.cause {
            FindingKind::OomFragmented => "fragmented",
            FindingKind::OomPendingFrees => "frees were waiting for another stream",
            FindingKind::OomExternal => "much is in use outside PyTorch's allocator",
            _ => "full",
        }
    }
}

/// The kinds of [`Finding`], the most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A request failed because tensors fill the device.
    OomFull,
    /// There was room, but not in one piece.
    OomFragmented,
    /// There would have been, had frees not been waiting for another stream.
    OomPendingFrees,
    /// Much of the device is held outside the allocator.
    OomExternal,
    /// The process died without closing its capture.
    Killed,
    /// A site gains memory from step to step.
    Leak,
    /// Only reference cycles keep some tensors alive.
    Cycle,
    /// Host memory keeps growing.
    HostGrowth,
    /// The allocator keeps giving back its cache to serve requests.
    Retries,
    /// One rank's peak stands out.
    Imbalance,
    /// Python's collector takes a share of the job's time.
    GcStall,
    /// Part of the history is lost.
    Truncated,
}

impl FindingKind {
    /// Its name in JSON.
    pub fn name(self) -> String {
        serde_json::to_value(self)
            .ok()
            .and_then(|it| it.as_str().map(str::to_owned))
            .unwrap_or_default()
    }

    /// Whether it ends a job.
    pub fn is_fatal(self) -> bool {
        self <= Self::Killed
    }
}

/// Something that went wrong.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    /// What kind of thing.
    pub kind: FindingKind,
    /// On which rank.
    pub rank: u32,
    /// The memory concerned, if any.
    pub bytes: Option<u64>,
    /// The code concerned, if any.
    pub site: Option<Site>,
    /// The whole of it, in words.
    pub message: String,
    /// The place of its file among the run's, where it is of one file.
    #[serde(skip)]
    pub file: Option<usize>,
    /// Its device, where it is of one.
    #[serde(skip)]
    pub device: Option<Device>,
}

impl Finding {
    /// One whose rank is yet to be filled in.
    pub(crate) fn new(
        kind: FindingKind,
        bytes: Option<u64>,
        site: Option<Site>,
        message: String,
    ) -> Self {
        Self { kind, rank: 0, bytes, site, message, file: None, device: None }
    }
}

/// A file that was read.
#[derive(Debug, Clone, Serialize)]
pub struct FileReport {
    /// Its path.
    pub path: String,
    /// The rank that it is of.
    pub rank: u32,
    /// `capture` or `snapshot`.
    pub kind: &'static str,
    /// The script or module, in a capture.
    pub program: Option<String>,
    /// The machine, in a capture.
    pub host: Option<String>,
    /// The process id, in a capture.
    pub pid: Option<u32>,
    /// Its index on each named axis of the device mesh, where the capture has that.
    pub mesh: BTreeMap<String, u32>,
}

impl FileReport {
    /// The last part of its path.
    pub fn name(&self) -> &str {
        self.path.rsplit(['/', '\\']).next().unwrap_or_default()
    }

    /// Its pipeline stage, where that is known.
    pub fn stage(&self) -> Option<u32> {
        ["pp", "pipeline", "pipe"].iter().find_map(|axis| self.mesh.get(*axis).copied())
    }
}

/// A file that could not be read.
#[derive(Debug, Clone, Serialize)]
pub struct Unreadable {
    /// Its path.
    pub path: String,
    /// Why not.
    pub message: String,
}

/// What `memgauge peak` says.
#[derive(Debug, Clone, Serialize)]
pub struct Peak {
    /// [`SCHEMA`].
    pub schema: u32,
    /// What the holders are added up by.
    pub by: Grouping,
    /// Each device, by rank.
    pub devices: Vec<DevicePeak>,
    /// As in the report.
    pub unreadable: Vec<Unreadable>,
}

/// One device at its requested peak. The fields are those of [`DeviceReport`].
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct DevicePeak {
    pub rank: u32,
    pub pid: Option<u32>,
    pub device_type: &'static str,
    pub device_index: u8,
    pub peak_requested_bytes: u64,
    pub peak_step: Option<u64>,
    pub kinds_inferred: bool,
    /// Every holder, largest first.
    pub holders: Vec<Holder>,
}
