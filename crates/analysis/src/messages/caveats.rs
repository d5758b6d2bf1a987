//! The notes under a report, a list of leaks or a comparison.

use memgauge_trace::Device;
use memgauge_units::size::{format, grouped};

use super::{counted, outcome};
use crate::detect::caveats::Caveat;
use crate::detect::leak::LeakDoubt;

/// Gives `None` for a process that simply finished.
pub fn describe(caveat: &Caveat) -> Option<String> {
    Some(match *caveat {
        Caveat::FromRecorder(ref sentence) => sentence.clone(),
        Caveat::ProcessEnded(ref end) => return outcome::of_process(end),
        Caveat::NothingAllocated => {
            "The snapshot was taken before any device memory was allocated.".to_owned()
        }
        Caveat::NoHistory(device) => format!(
            "There is no history for {device}, so this is the state when the snapshot was taken, and \
             not a true peak. To record a history, call torch.{}.memory._record_memory_history() before \
             the code of interest, or start the job with `memgauge run`.",
            device.kind.name(),
        ),
        Caveat::LiveBeforeHistory { device, bytes } => format!(
            "Recording on {device} began with {} already live. That memory has no stacks.",
            format(bytes)
        ),
        Caveat::PeakWasDropped { device, highest_kept_bytes } => format!(
            "The events at the peak of {device} are missing. The holders shown are those at the highest \
             point that the capture still has, {}.",
            format(highest_kept_bytes),
        ),
        Caveat::PinnedOverhead { requested, reserved } => format!(
            "Tensors on the host peaked at {}, but took up to {}. The allocator of pinned memory rounds \
             each block up to a power of two, and keeps the blocks that are freed.",
            format(requested),
            format(reserved),
        ),
        Caveat::OutsideJump(device, jump) => format!(
            "The memory of {device} that is in use outside PyTorch's allocator jumped by {} in step {}, as it \
             does when NCCL or another library first runs, or when another process starts.",
            format(jump.bytes),
            grouped(jump.step),
        ),
        Caveat::NoPythonStacks => {
            "The history has no Python stacks, so no memory can be traced to a line. To record them, \
             give stacks=\"python\" to _record_memory_history(), or start the job with `memgauge run`."
                .to_owned()
        }
        Caveat::WaitingFrees(bytes) => format!(
            "In one step, at least {} is freed while another stream may still use it. A real GPU lags behind, so \
             its peak can be higher than this. PyTorch waits for those blocks when memory is short, so the \
             verdict holds.",
            format(bytes)
        ),
        Caveat::OneOffGarbage { device, bytes } => format!(
            "{} on {device} stayed in a reference cycle until Python's garbage collector ran. That \
             happened only once.",
            format(bytes)
        ),
    })
}

pub fn leak_doubt(doubt: LeakDoubt) -> String {
    let record_more = |is_capture| match is_capture {
        true => "Record at least 6 steps, for example with --steps 6.",
        false => "Record at least 6 steps, or start the job with `memgauge run`.",
    };
    match doubt {
        LeakDoubt::NoHistory => {
            "There is no history to find leaks in. Start the job with `memgauge run`.".to_owned()
        }
        LeakDoubt::TooFewSteps { steps: 0, is_capture } => {
            format!("No steps were found, so leaks cannot be detected. {}", record_more(is_capture))
        }
        LeakDoubt::TooFewSteps { steps, is_capture } => {
            format!("{} cannot show a leak. {}", counted(steps, "step"), record_more(is_capture))
        }
        LeakDoubt::NoStacks => {
            "Without stacks, a small leak cannot be told from other memory. Record with \
             stacks=\"python\"."
                .to_owned()
        }
        LeakDoubt::MayBeWarmUp { is_capture } => format!(
            "Memory grew in steps 2 and 3, which is too few to tell a leak from a warm-up. {}",
            record_more(is_capture)
        ),
        LeakDoubt::MayBeInFlight => {
            "One line allocated many blocks, and a few of them are still live. That may be a leak, or \
             work in flight on other threads. Record for longer, or mark the steps with session.step()."
                .to_owned()
        }
    }
}

/// Puts the ranks before a note that does not hold for all of them.
pub fn for_ranks(ranks: &[u32], note: &str) -> String {
    match ranks {
        [] => note.to_owned(),
        [rank] => format!("Rank {rank}: {note}"),
        [first, others @ ..] => format!("Rank {first} and {} more: {note}", others.len()),
    }
}

/// `paths` are oldest first.
pub fn earlier_runs(paths: &[String]) -> Option<String> {
    let latest = paths.last()?;
    Some(match paths.len() {
        1 => format!("A capture of an earlier run was left out: {latest}"),
        count => format!("{count} captures of earlier runs were left out. The latest is {latest}"),
    })
}

pub fn different_devices(before: Device, after: Device) -> String {
    format!("This compares {before} with {after}.")
}

/// Why one of two compared peaks is not the job's true peak.
#[derive(Debug, Clone, Copy)]
pub enum FalsePeak {
    RanOutOfMemory,
    NoHistory,
}

pub fn false_peak(is_first: bool, reason: FalsePeak) -> String {
    let which = if is_first { "first" } else { "second" };
    match reason {
        FalsePeak::RanOutOfMemory => {
            format!("The {which} run ran out of memory, so it never reached its true peak.")
        }
        FalsePeak::NoHistory => format!(
            "The {which} run has no history, so its peak is only the state when the snapshot was taken."
        ),
    }
}
