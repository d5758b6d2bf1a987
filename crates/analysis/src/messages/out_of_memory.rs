//! Explains a failed request.

use memgauge_units::size::format;

use super::causes::{self, Words};
use super::{blocks, counted, cures, in_step, origin, sentences};
use crate::cures::CacheCure;
use crate::detect::causes::general::General;
use crate::detect::causes::{Cause, Problem};
use crate::detect::need::{Basis, Need};
use crate::detect::out_of_memory::{
    CloseCall, MemoryAtFailure, Obstacle, OomCause, OutOfMemory, OutsideAllocator,
};

/// The cause in a few words, for a headline.
pub fn cause(cause: OomCause) -> &'static str {
    match cause {
        OomCause::Full => "the memory is full",
        OomCause::Fragmented => "the free memory is fragmented",
        OomCause::PendingFrees => "frees were waiting for another stream",
        OomCause::External => "much memory is in use outside PyTorch's allocator",
    }
}

/// Where and when it happened, the first cause with its fix, and the allocator's state.
pub fn finding(failure: &OutOfMemory, cures: &[CacheCure]) -> String {
    let survived = if failure.survived { ", which the job survived" } else { "" };
    sentences![
        format!("Out of memory on {}{}{survived}.", failure.device, in_step(failure.step)),
        failure.causes.first().map(|first| describe_cause(first, cures).whole()),
        explanation(failure),
    ]
}

/// The fix for fragmentation is a setting, if a replay has found one.
pub fn describe_cause(cause: &Cause, cures: &[CacheCure]) -> Words {
    let words = causes::describe(cause);
    let setting = cures.iter().find(|cure| cure.setting().is_some());
    match (&cause.problem, setting) {
        (Problem::General(General::Fragmentation), Some(cure)) => {
            Words { fix: cures::describe(cure), ..words }
        }
        _ => words,
    }
}

/// What was asked for, and the arithmetic of why it failed.
pub fn explanation(failure: &OutOfMemory) -> String {
    let memory = &failure.memory;
    let requester = failure.requester.as_ref().map_or("The job".to_owned(), |site| site.place());
    let through = failure.library_call.as_ref().map(|call| {
        format!(", in {} at {}", call.function.as_deref().unwrap_or_default(), call.place())
    });
    let request = format(memory.request);
    let facts = blocks::describe(&failure.request).map(|facts| match failure.request.shape {
        Some(_) => format!(" for {facts}"),
        None => format!(" {facts}"),
    });
    sentences![
        format!(
            "{requester} asked for {request}{}{}.",
            facts.unwrap_or_default(),
            through.unwrap_or_default()
        ),
        match failure.cause {
            OomCause::Full => full(failure),
            OomCause::Fragmented => fragmented(failure),
            OomCause::PendingFrees => pending_frees(memory),
            OomCause::External => external(memory),
        },
        close_call(failure).filter(|_| failure.device.has_caching_allocator()),
        need(failure.need).filter(|_| failure.cause == OomCause::Full && !failure.survived),
    ]
}

fn full(failure: &OutOfMemory) -> String {
    let memory = &failure.memory;
    let [requested, usable, unused] =
        [memory.requested, memory.usable(), memory.unused].map(format);
    match failure.device.has_caching_allocator() {
        true => format!(
            "Tensors held {requested} of the {usable} that PyTorch could use{}, with {} free and \
             {unused} cached.",
            under_limit(memory),
            free(memory),
        ),
        false => format!("The operating system refused, while tensors held {requested}."),
    }
}

/// A dry run's verdict gives the result of its rerun.
fn need(Need { bytes, basis }: Need) -> Option<String> {
    let bytes = format(bytes);
    Some(match basis {
        Basis::Rerun { .. } => return None,
        Basis::EarlierIteration => {
            format!("Going by an earlier iteration, tensors would have peaked at about {bytes}.")
        }
        Basis::StillToCome(rest) => format!(
            "With {} of gradients and optimizer state still to come, tensors need at least {bytes}.",
            format(rest)
        ),
        Basis::Unknown => "How much the rest of the iteration needs is not known.".to_owned(),
    })
}

fn fragmented(failure: &OutOfMemory) -> String {
    let memory = &failure.memory;
    let (unused, free, limit) = (format(memory.unused), free(memory), under_limit(memory));
    sentences![
        match memory.largest_unused_piece >= memory.request {
            true => format!(
                "{unused} was cached but unused, and {free} was free{limit}. The cached pieces that \
                 were large enough belong to another stream or pool, or exceed max_split_size_mb."
            ),
            false => format!(
                "{unused} was cached but unused, in pieces of at most {}, and {free} was free{limit}.",
                format(memory.largest_unused_piece),
            ),
        },
        failure.blamed().map(|holder| format!(
            "{} from {} {} {} of that cache from being freed.",
            counted(holder.blocks, "block"),
            origin(holder),
            if holder.blocks == 1 { "keeps" } else { "keep" },
            format(holder.bytes),
        )),
    ]
}

fn pending_frees(memory: &MemoryAtFailure) -> String {
    format!(
        "Only {} was free{}, while {} of frees was pending.",
        free(memory),
        under_limit(memory),
        format(memory.pending),
    )
}

fn external(memory: &MemoryAtFailure) -> String {
    let outside = memory.outside.map(|outside| {
        let at_least = if outside.is_lower_bound { "At least " } else { "" };
        let bytes = format(outside.bytes);
        format!(
            "{at_least}{bytes} of the device was in use outside its allocator. {}",
            suspects(outside)
        )
    });
    sentences![
        format!("PyTorch held {}, and {} was free.", format(memory.reserved), free(memory)),
        outside
    ]
}

fn suspects(outside: OutsideAllocator) -> String {
    match outside.other_processes {
        Some(bytes) if bytes >= outside.bytes / 2 => format!(
            "Other processes had {}. nvidia-smi lists them, unless they are in another container.",
            format(bytes)
        ),
        Some(_) => "At the last step, other processes had little of it. Look first for a library with \
                    an allocator of its own. Then look for a process that started after that step, or \
                    that is in another container."
            .to_owned(),
        None => "Look for another process, or for a library with an allocator of its own.".to_owned(),
    }
}

fn free(memory: &MemoryAtFailure) -> String {
    format(match memory.obstacle {
        Obstacle::DriverRefused => memory.device_free,
        Obstacle::DeviceIsFull | Obstacle::OwnLimit => memory.obtainable,
    })
}

fn under_limit(memory: &MemoryAtFailure) -> &'static str {
    match memory.obstacle {
        Obstacle::OwnLimit => " under the job's own limit (per_process_memory_fraction)",
        Obstacle::DeviceIsFull | Obstacle::DriverRefused => "",
    }
}

fn close_call(failure: &OutOfMemory) -> Option<String> {
    if failure.memory.obstacle == Obstacle::DriverRefused {
        let sentence = "A driver can refuse a request although memory is free, mostly when the device \
                        is nearly full.";
        return Some(sentence.to_owned());
    }
    Some(match failure.memory.close_call(failure.need)? {
        CloseCall::MissedBy(bytes) => {
            format!("It was a close call: the iteration needs about {} more.", format(bytes))
        }
        CloseCall::SpareIfPacked(bytes) => format!(
            "It was a close call: even with no gaps between blocks, only {} would be left.",
            format(bytes)
        ),
    })
}
