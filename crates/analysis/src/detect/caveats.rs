//! What bears on the figures without being a problem of the job. These become a report's notes.

use memgauge_trace::{Device, DeviceTrace, MIN_CYCLE_BYTES, Start, Usage, fact};

use super::Detector;
use super::outside_growth::OutsideGrowth;
use super::pinned_rounding::PinnedRounding;
use crate::index::device::{DeviceIndex, ProcessIndex};
use crate::index::outcome::ProcessEnd;
use crate::index::outside::{self, Jump};

/// Any data loader that pins its batches wastes a little memory, which is not worth a note.
const MIN_PINNED_OVERHEAD: u64 = 16 << 20;

#[derive(Debug, Clone)]
pub enum Caveat {
    /// A sentence that the recorder put into the capture.
    FromRecorder(String),
    /// How the process ended. The report's outcome says the same.
    ProcessEnded(ProcessEnd),
    /// The snapshot has no device.
    NothingAllocated,
    /// The snapshot has a state, but no events.
    NoHistory(Device),
    /// Memory with no stacks was already live when the history began.
    LiveBeforeHistory {
        device: Device,
        bytes: u64,
    },
    /// The events at the peak were dropped, so the holders are those of a lower point.
    PeakWasDropped {
        device: Device,
        highest_kept_bytes: u64,
    },
    NoPythonStacks,
    /// The largest sudden rise of the memory outside the allocator.
    OutsideJump(Device, Jump),
    /// The allocator of pinned memory holds much more than its tensors ever asked for at once.
    PinnedOverhead {
        requested: u64,
        reserved: u64,
    },
    /// In one step of a dry run, the frees of this many bytes had to wait for another stream.
    WaitingFrees(u64),
    /// Much memory was in a reference cycle, but only once.
    OneOffGarbage {
        device: Device,
        bytes: u64,
    },
}

pub fn of(process: &ProcessIndex<'_>) -> Vec<Caveat> {
    let trace = process.trace;
    let mut caveats: Vec<_> = match trace.capture() {
        Some(capture) => {
            let notes =
                trace.facts.iter().filter(|((_, key), _)| key.starts_with(fact::NOTE_PREFIX));
            let notes = capture.metadata.missing.iter().chain(notes.map(|(_, note)| note));
            let ended = ProcessEnd::of(trace).map(Caveat::ProcessEnded);
            notes.cloned().map(Caveat::FromRecorder).chain(ended).collect()
        }
        None if trace.devices.is_empty() => vec![Caveat::NothingAllocated],
        None => trace.devices.iter().filter_map(of_snapshot_start).collect(),
    };
    caveats.extend(process.devices.iter().flat_map(of_device));
    caveats
}

fn of_snapshot_start(history: &DeviceTrace) -> Option<Caveat> {
    let (device, bytes) = (history.device, history.stretches[0].start.usage.requested);
    match history.start {
        Start::Whole if history.event_count() == 0 => Some(Caveat::NoHistory(device)),
        Start::Whole if bytes > 0 => Some(Caveat::LiveBeforeHistory { device, bytes }),
        _ => None,
    }
}

fn of_device(index: &DeviceIndex<'_>) -> Vec<Caveat> {
    let (device, usage, garbage) = (index.device(), &index.usage, index.garbage());
    let mut caveats = Vec::new();
    if usage.highest_bytes < usage.peak.requested {
        caveats.push(Caveat::PeakWasDropped { device, highest_kept_bytes: usage.highest_bytes });
    }
    if !index.roles.has_stacks && index.trace.capture().is_none() && index.history.event_count() > 0
    {
        caveats.push(Caveat::NoPythonStacks);
    }
    // Ignore an overhead under a tenth of the host's peak.
    let jump = outside::jumps(index.trace, device).into_iter().max_by_key(|jump| jump.bytes);
    let jump = jump.filter(|_| OutsideGrowth::on_device(index).is_empty());
    caveats.extend(jump.map(|jump| Caveat::OutsideJump(device, jump)));
    let Usage { requested, reserved } = usage.peak;
    if !device.has_caching_allocator()
        && reserved.saturating_sub(requested) > (requested / 10).max(MIN_PINNED_OVERHEAD)
        && PinnedRounding::on_device(index).is_empty()
    {
        caveats.push(Caveat::PinnedOverhead { requested, reserved });
    }
    let waiting = index.history.simulated.then(|| most_waiting_bytes(index));
    // Ignore what could raise the peak by under a twentieth.
    caveats.extend(waiting.filter(|&bytes| bytes > requested / 20).map(Caveat::WaitingFrees));
    let is_large = garbage.one_off_bytes >= MIN_CYCLE_BYTES.max(usage.peak.requested / 10);
    // After a failure, the garbage that matters is among its causes.
    if is_large && garbage.recurring.is_empty() && index.fatal_failure().is_none() {
        caveats.push(Caveat::OneOffGarbage { device, bytes: garbage.one_off_bytes });
    }
    caveats
}

/// The most bytes in one step whose free did not complete with the very next event.
fn most_waiting_bytes(index: &DeviceIndex<'_>) -> u64 {
    let mut by_step = vec![0u64; index.steps.ends.len() + 1];
    for block in index.lifetimes.iter().filter(|it| it.until.saturating_sub(it.released) > 2) {
        let bytes = &mut by_step[index.steps.before(block.released)];
        *bytes = bytes.saturating_add(block.size);
    }
    by_step.into_iter().max().unwrap_or(0)
}
