//! The first lines of each answer, which the terminal, the viewer and the exports share.

use memgauge_trace::Device;
use memgauge_units::size::{format, grouped};

use super::{counted, in_step, out_of_memory, seconds};
use crate::detect::out_of_memory::OomCause;
use crate::index::site::shortest_unique_path;

/// The headline of a run that has no devices.
pub const NO_MEMORY: &str = "No memory was recorded.";

/// The note on a trace whose blocks have no labels.
pub const KINDS_ARE_INFERRED: &str = "Kinds are inferred from stacks and lifetimes.";

pub(crate) const NO_FORWARD_PASS: &str =
    "No forward pass was seen, so this may cover only the job's set-up.";

/// What tells a device from the others in its run.
pub(crate) enum DeviceContext<'a> {
    File(&'a str),
    Rank { rank: u32, pipeline_stage: Option<u32> },
    OnlyProcess,
}

pub(crate) fn device_name(
    device: Device,
    is_simulated: bool,
    context: DeviceContext<'_>,
) -> String {
    let name = format!("{}{device}", if is_simulated { "simulated " } else { "" });
    match context {
        DeviceContext::File(file) => format!("{name} of {file}"),
        DeviceContext::Rank { rank, pipeline_stage: Some(stage) } => {
            format!("rank {rank} ({name}, pipeline stage {stage})")
        }
        DeviceContext::Rank { rank, pipeline_stage: None } => format!("rank {rank} ({name})"),
        DeviceContext::OnlyProcess if !device.has_caching_allocator() => "the CPU".to_owned(),
        DeviceContext::OnlyProcess => name,
    }
}

/// The step that something happened in, and how many steps the job finished.
#[derive(Clone, Copy)]
pub(crate) struct When {
    pub step: Option<u64>,
    pub finished_steps: u64,
    /// Whether it was in a loop of inference, which comes before the step's own work.
    pub is_inference: bool,
}

impl When {
    /// `, in step 3`, or nothing if the step is not known.
    fn clause(self) -> String {
        match self.step {
            Some(step @ 2..) if self.is_inference => {
                format!(", during inference after step {}", grouped(step - 1))
            }
            Some(step) if step > self.finished_steps => {
                format!(", after step {}", grouped(self.finished_steps))
            }
            Some(_) => format!(",{}", in_step(self.step)),
            None => String::new(),
        }
    }
}

/// `when` is `None` for a snapshot with no history.
pub(crate) fn peak(device: &str, bytes: u64, when: Option<When>) -> String {
    match when {
        Some(when) => format!("Tensors peaked at {} on {device}{}.", format(bytes), when.clause()),
        None => format!("Tensors held {} on {device}.", format(bytes)),
    }
}

/// A step in which a request fails never ends, so it is not called "after" the previous one.
pub(crate) fn fatal_failure(device: &str, when: When) -> String {
    let when = match when {
        When { step: Some(1), is_inference: true, .. } => ", during inference".to_owned(),
        when => When { finished_steps: u64::MAX, ..when }.clause(),
    };
    format!("Out of memory on {device}{when}.")
}

pub(crate) fn survived_failures(count: u64, step: Option<u64>, cause: OomCause) -> String {
    let which = if count == 1 { "It" } else { "The last one" };
    format!(
        "{} failed, and the job went on. {which} failed{} because {}.",
        counted(count, "request"),
        in_step(step),
        out_of_memory::cause(cause),
    )
}

/// How much more an allocator could have held.
pub fn headroom(bytes: u64) -> String {
    format!("The device had room for {} more.", format(bytes))
}

/// The verdict of a dry run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FitVerdict {
    /// The job fits.
    Fits,
    /// The job fits, with less than 2% of the device to spare.
    BarelyFits,
    /// The job fits for now, but it leaks.
    FitsUntilLeak,
    /// The job fits, but it never ran its model.
    OnlySetUpFits,
    /// The job ran out of memory.
    DoesNotFit,
    /// A real GPU's values could give the opposite verdict.
    DependsOnGuess,
    /// The capacity is within the range that the dry run's estimates leave open.
    DependsOnEstimate,
    /// The job was cut short, or is still running.
    Partial,
    /// The job neither finished nor ran out of memory.
    Unknown,
}

/// The figures of a dry run's verdict, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct FitFigures {
    /// The size of the device.
    pub capacity: u64,
    /// What was left at the allocator's peak.
    pub spare: u64,
    /// The smallest device on which the job runs.
    pub needed: Option<u64>,
    /// A lower bound of that.
    pub needed_at_least: Option<u64>,
}

/// States a dry run's verdict for the GPU with this product name.
pub fn fit(verdict: FitVerdict, product: Option<&str>, figures: FitFigures) -> String {
    let FitFigures { capacity, spare, needed, needed_at_least } = figures;
    let gpu = format!("{} ({})", product.unwrap_or("GPU"), format(capacity));
    let fits = format!("It fits on {gpu}, with {} to spare", format(spare));
    match verdict {
        FitVerdict::Fits => format!("{fits}."),
        FitVerdict::BarelyFits => format!(
            "{fits}. That is under 2% of the device, so another driver or a slightly longer batch can \
             make it fail."
        ),
        FitVerdict::FitsUntilLeak => format!("{fits}, until a leak uses that up."),
        FitVerdict::OnlySetUpFits => format!("{NO_FORWARD_PASS} {fits}."),
        FitVerdict::DoesNotFit => {
            // With no limit, a job that catches a failure takes another path, and may need less.
            let more = |bytes: Option<u64>| bytes.filter(|&bytes| bytes > capacity).map(format);
            let need = match (more(needed), more(needed_at_least)) {
                (Some(bytes), _) => format!(" It needs {bytes}."),
                (None, Some(bytes)) => format!(" It needs at least {bytes}."),
                (None, None) => String::new(),
            };
            format!("It does not fit on {gpu}.{need}")
        }
        FitVerdict::DependsOnGuess => {
            let need =
                needed.map(|bytes| format!(" With the usual guesses, it needs {}.", format(bytes)));
            format!("The dry run cannot tell whether it fits on {gpu}.{}", need.unwrap_or_default())
        }
        FitVerdict::DependsOnEstimate => format!(
            "The dry run cannot tell whether it fits on {gpu}. A real GPU may run it, perhaps with \
             slower kernels, or may run out of memory."
        ),
        FitVerdict::Partial => format!(
            "No verdict for {gpu}: these figures are partial, and the real peak may be higher."
        ),
        FitVerdict::Unknown => format!("No verdict for {gpu}."),
    }
}

/// The limit of a dry run that was stopped after some steps.
pub fn fit_covers(steps: u64) -> String {
    format!(
        "That covers {}. A later evaluation or a longer batch may need more. Raise --steps to include it.",
        counted(steps, "step")
    )
}

/// How far a running dry run has got.
pub fn progress(finished_steps: u64, peak_reserved: u64) -> String {
    format!("step {}, peak so far {}", grouped(finished_steps + 1), format(peak_reserved))
}

/// A note on pauses that are too small to be a finding.
pub fn gc_time(lost_us: u64, elapsed_us: u64) -> String {
    format!(
        "Python's garbage collector took {} of the job's {}.",
        seconds(lost_us),
        seconds(elapsed_us)
    )
}

/// The headline of `leaks`. `count` is `None` if the run is too short to tell.
pub fn leaks(count: Option<u64>, steps: u64, iterations: u64, steps_are_inferred: bool) -> String {
    let inferred = match steps_are_inferred && iterations == 0 {
        true => " The steps were inferred from the allocations.",
        false => "",
    };
    let steps = steps_or_iterations(steps, iterations);
    match count {
        None => "There is not enough data to tell whether the job leaks.".to_owned(),
        Some(0) => format!("No line leaks tensors over {steps}.{inferred}"),
        Some(count) => format!("Found {} over {steps}.{inferred}", counted(count, "leak")),
    }
}

pub(crate) fn steps_or_iterations(steps: u64, iterations: u64) -> String {
    if iterations > 0 { counted(iterations, "iteration") } else { counted(steps, "step") }
}

/// A change in bytes, with its sign.
pub fn signed_bytes(delta: i64) -> String {
    format!("{}{}", if delta < 0 { '-' } else { '+' }, format(delta.unsigned_abs()))
}

/// The headline of `diff`.
pub fn diff(before: u64, after: u64, delta: i64, has_changes: bool) -> String {
    let [before, after] = [before, after].map(format);
    match (delta, has_changes) {
        (0, false) => format!("The peak is {after} in both runs, from the same lines."),
        (0, true) => format!("The peak is {after} in both runs."),
        _ => format!("The peak went from {before} to {after} ({}).", signed_bytes(delta)),
    }
}

/// The headline of `check`.
pub fn check(passed: Option<bool>) -> &'static str {
    match passed {
        Some(true) => "Passed.",
        Some(false) => "Failed.",
        None => "Undecided: there is not enough data.",
    }
}

/// Says that a replay reproduces a trace exactly.
pub fn exact_replay(requests: u64) -> String {
    let requests = counted(requests, "request");
    format!("Under the recorded settings, the replay matches all {requests} and every segment.")
}

/// Says how far a replay is from a trace. The two peaks are the replayed and the recorded one.
pub fn inexact_replay(same_placements: u64, requests: u64, reserved_peaks: [u64; 2]) -> String {
    let [replayed, recorded] = reserved_peaks.map(format);
    format!(
        "Under the recorded settings, the replay gives {:.1}% of {} their recorded address. It reserves \
         {replayed}, where the job reserved {recorded}.",
        (same_placements as f64 / requests.max(1) as f64 * 1000.0).floor() / 10.0,
        counted(requests, "request"),
    )
}

/// The bounds between which the allocator's settings can move its peak.
pub fn replay_bounds(peak_requested: u64, limit: Option<u64>) -> String {
    let limit = limit.map_or("no limit".into(), |bytes| format!("a limit of {}", format(bytes)));
    format!("Tensors peak at {}, and the allocator has {limit}.", format(peak_requested))
}

/// The note below a table of layers.
pub const LAYERS_ARE_FOLDED: &str =
    "A * stands for repeated layers, which are added up. To see each one, add --json.";

/// The note below a table of layers or tensors that has none.
pub const NO_SHAPES_OR_LAYERS: &str = "Only a capture from memgauge's native recorder knows shapes \
    and layers. For a snapshot, use --by module or --by line.";

/// Names one of several unrelated files. A capture's own name says little, so it gets its folder.
pub fn file_name(path: &str, all: &[&str], program: Option<&str>) -> String {
    let unique = shortest_unique_path(path, all);
    let Some(script) = program.and_then(|it| it.rsplit(['/', '\\']).next()) else {
        return unique.to_owned();
    };
    let with_folder =
        path.rmatch_indices(['/', '\\']).nth(1).map_or(path, |(at, _)| &path[at + 1..]);
    format!("{} ({script})", if unique.len() > with_folder.len() { unique } else { with_folder })
}
