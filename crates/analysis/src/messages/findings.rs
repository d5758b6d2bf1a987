//! The message of each kind of evidence.

use memgauge_trace::Exit;
use memgauge_units::size::{format, grouped};

use super::outcome::{after_steps, describe_exit};
use super::{
    causes, counted, growth, in_step, origin_of_change, out_of_memory, seconds, sentences, subject,
};
use crate::cures::CacheCure;
use crate::detect::Evidence;
use crate::detect::cycle::{Cycle, CycleProof};
use crate::detect::gc_stall::GcStall;
use crate::detect::imbalance::Imbalance;
use crate::detect::killed::{Killed, LiveAtEnd};
use crate::detect::pinned_rounding::PinnedRounding;
use crate::detect::retries::Retries;
use crate::detect::truncated::{EarlyEnd, Truncated};
use crate::detect::wrong_device::WrongDevice;

/// `cures` are those of the same device.
pub fn describe(evidence: &Evidence, cures: &[CacheCure]) -> String {
    match evidence {
        Evidence::OutOfMemory(failure) => out_of_memory::finding(failure, cures),
        Evidence::Killed(found) => killed(found),
        Evidence::WrongDevice(found) => wrong_device(found),
        Evidence::Leak(found) => growth::leak(found),
        Evidence::Cause(found) => causes::describe(found).whole(),
        Evidence::PinnedRounding(found) => pinned_rounding(found),
        Evidence::Cycle(found) => cycle(found),
        Evidence::HostGrowth(found) => growth::host(found),
        Evidence::OutsideGrowth(found) => growth::outside(found),
        Evidence::Retries(found) => retries(found),
        Evidence::Imbalance(found) => imbalance(found),
        Evidence::GcStall(found) => gc_stall(found),
        Evidence::Truncated(found) => truncated(found),
    }
}

fn killed(killed: &Killed) -> String {
    sentences![
        format!("Process {} ended abruptly {}.", killed.pid, after_steps(killed.steps)),
        match killed.exit {
            Exit::Code(code) => format!("It called os._exit({code}), or a library called exit()."),
            Exit::Signal(_) => format!("It {}.", describe_exit(killed.exit)),
            Exit::NotSeen | Exit::Gone => {
                "It may have crashed, called os._exit(), or been killed by the kernel's OOM killer, a \
                 scheduler or its parent."
                    .to_owned()
            }
        },
        killed.at_end.as_ref().map(live_at_end),
        killed.may_be_alive.then_some(
            "Its end was not observed, so it may only be suspended, or unable to reach this disk."
        ),
    ]
}

fn live_at_end(live: &LiveAtEnd) -> String {
    sentences![
        format!("Its tensors held {} at that point.", format(live.bytes)),
        live.largest_site
            .as_ref()
            .map(|site| format!("The largest share came from {}.", site.place())),
    ]
}

fn wrong_device(found: &WrongDevice) -> String {
    let WrongDevice { device, own_device, .. } = found;
    sentences![
        format!(
            "{} puts {} on {device}, but this rank computes on {own_device}. The rank that owns {device} \
             loses that memory and a CUDA context to each rank that does this.",
            subject(found.site.as_ref()),
            format(found.bytes),
        ),
        match found.is_loaded_from_a_file {
            true =>
                "Pass map_location=\"cpu\" to torch.load, which otherwise uses the device that saved the file.",
            false => "Call torch.cuda.set_device(local_rank) first, and name no other device.",
        },
    ]
}

fn pinned_rounding(found: &PinnedRounding) -> String {
    format!(
        "{} pins {} in {}, but takes {} of host memory, because the allocator of pinned memory rounds \
         each buffer up to a power of two. Carve the buffers from one block, or choose sizes just under \
         a power of two.",
        subject(found.site.as_ref()),
        format(found.requested_bytes),
        counted(found.buffers, "buffer"),
        format(found.taken_bytes),
    )
}

fn cycle(cycle: &Cycle) -> String {
    let amount = format!("{} in {}", format(cycle.bytes), counted(cycle.blocks, "tensor"));
    let source = cycle.site.as_ref().map(|site| match cycle.has_other_sites {
        true => format!("The largest share came from {}.", site.place()),
        false => format!("They came from {}.", site.place()),
    });
    let kept =
        format!("Reference cycles kept up to {amount} alive until Python's garbage collector ran.");
    match &cycle.proof {
        CycleProof::Seen(objects) => sentences![
            kept,
            source,
            format!("The cycle is {objects}."),
            "Break it, or make one of its links a weakref.",
        ],
        CycleProof::FreedByCollector => sentences![
            kept,
            source,
            "The cycle itself was not seen. To see it, run with --gc auto, which collects more often.",
        ],
        CycleProof::FreedInBursts => sentences![
            format!("{amount} piled up, and unrelated code then freed them all at once."),
            source,
            "Either Python's garbage collector freed reference cycles there, or the job emptied a \
             list. `memgauge run` tells which, and shows the cycle.",
        ],
    }
}

fn retries(retries: &Retries) -> String {
    let in_all = match retries.released_bytes {
        0 => String::new(),
        bytes => format!(", {} in all", format(bytes)),
    };
    sentences![
        format!(
            "The allocator of {} ran out of room {} and had to release its cache{in_all}.",
            retries.device,
            counted(retries.count, "time"),
        ),
        "Each release stalls the device, and a slightly larger batch would fail.",
        retries
            .site
            .as_ref()
            .map(|site| format!("Requests from {} caused it most often.", site.place())),
    ]
}

fn imbalance(imbalance: &Imbalance) -> String {
    let sites = imbalance.sites.iter().map(|change| {
        format!(
            "{} more from {}",
            format(change.delta_bytes.unsigned_abs()),
            origin_of_change(change)
        )
    });
    let sites: Vec<_> = sites.collect();
    let stage = imbalance.pipeline_stage.map(|stage| format!(" of pipeline stage {stage}"));
    sentences![
        format!(
            "Rank {} peaked at {}{}. That is {} above rank {}, which is the median{}.",
            imbalance.rank,
            format(imbalance.peak_bytes),
            in_step(imbalance.peak_step),
            format(imbalance.excess_bytes),
            imbalance.median_rank,
            stage.unwrap_or_default(),
        ),
        (!sites.is_empty()).then(|| format!("It has {}.", sites.join(", "))),
    ]
}

fn gc_stall(stall: &GcStall) -> String {
    sentences![
        format!(
            "Python's garbage collector cost the job {} of {} ({:.0}%), in pauses of up to {}.",
            seconds(stall.lost_us),
            seconds(stall.elapsed_us),
            stall.lost_us as f64 / stall.elapsed_us as f64 * 100.0,
            seconds(stall.longest_us),
        ),
        (stall.rank_count > 1).then(|| format!(
            "No rank paused for more than {} in all, but each rank waits for the pauses of the others.",
            seconds(stall.worst_rank_us)
        )),
        match stall.is_mostly_explicit {
            true => {
                "Most of that time is in the job's own calls of gc.collect(). Remove them, and run \
                 with --gc auto."
            }
            false => "To save most of that time, run with --gc auto, or give gc=\"auto\" to the session.",
        },
    ]
}

fn truncated(truncated: &Truncated) -> String {
    match truncated {
        Truncated::RingWrapped { device, kept_events, .. } => format!(
            "The history of {device} has lost its start. PyTorch kept only the last {}, so an earlier \
             peak may have been higher. To keep more, give torch.{}.memory._record_memory_history() a \
             larger max_entries.",
            if *kept_events == 1 { "event".into() } else { counted(*kept_events, "event") },
            device.kind.name(),
        ),
        Truncated::StartsLate { device, live_at_start, may_have_wrapped } => format!(
            "The history of {device} begins partway through the run, with {} already live. {} An earlier \
             peak may have been higher.",
            format(*live_at_start),
            match may_have_wrapped {
                true => "Either recording started late, or max_entries dropped the oldest events.",
                false => "Recording started late, or was started again.",
            },
        ),
        Truncated::EndsEarly { steps, reason } => {
            sentences![
                format!("The capture ended early, {}.", after_steps(*steps)),
                early_end(reason)
            ]
        }
        Truncated::Damaged { kept_events } => format!(
            "The capture is damaged, so its history ended early or has a gap. The figures are from \
             the part that passes its checksums, which has {}.",
            counted(*kept_events, "event"),
        ),
        Truncated::NotedGap(reason) => reason.clone(),
        Truncated::EventsDropped { kept_events, all_events, size_cap } => format!(
            "The capture holds {} of {} events, {}. The peaks and the count of steps still cover the \
             whole run.",
            grouped(*kept_events),
            grouped(*all_events),
            match size_cap {
                Some(cap) => format!("to stay under its size cap of {}", format(*cap)),
                None => "because the disk fell behind or the file is damaged".to_owned(),
            },
        ),
    }
}

fn early_end(reason: &EarlyEnd) -> String {
    const WENT_ON: &str = "The job went on without being recorded.";
    match reason {
        EarlyEnd::RecorderStopped => {
            sentences!["The recorder had to stop, and its warning in the job's output says why.", WENT_ON]
        }
        EarlyEnd::UnclosedCopy(at_end) => sentences![
            "This file is a copy of a capture that was not closed. Either it was copied or compressed \
             while the job ran, or the job had been killed.",
            at_end.as_ref().map(live_at_end),
        ],
        EarlyEnd::WriteFailed => {
            sentences!["The file could no longer be written, perhaps because the disk was full.", WENT_ON]
        }
        EarlyEnd::FileIsCutOff => {
            "The file is cut off, perhaps by an interrupted copy. The figures cover everything before \
             the cut."
                .to_owned()
        }
    }
}
