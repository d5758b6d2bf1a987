//! Says what a trace does not know, and why.

use memgauge_trace::{CaptureInfo, DeviceTrace, Ending, Exit, Outcome, Start, Trace, fact};
use memgauge_units::size;

use crate::holders::Holder;
use crate::outcome_message::{after_steps, describe, ending_note};
use crate::{Finding, FindingKind, Site, source};

/// What is missing: as findings where history was lost, and as notes where it was never recorded.
#[derive(Debug, Default)]
pub struct Gaps {
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    /// The one among the notes that says how the process ended.
    pub ending_note: Option<String>,
}

impl Gaps {
    fn truncated(&mut self, bytes: Option<u64>, message: String) {
        self.findings.push(Finding::new(FindingKind::Truncated, bytes, None, message));
    }

    pub fn of_snapshot(trace: &Trace) -> Self {
        let mut gaps = Self::default();
        trace.devices.iter().for_each(|history| gaps.add_snapshot_device(history));
        if trace.devices.is_empty() {
            gaps.notes
                .push("The snapshot was taken before any device memory was allocated.".into());
        }
        gaps
    }

    fn add_snapshot_device(&mut self, history: &DeviceTrace) {
        let (device, events) = (history.device, history.event_count());
        let inherited = history.stretches[0].start.usage.requested;
        let live = size::format(inherited);
        let call = format!("torch.{}.memory._record_memory_history", device.kind.name());
        match history.start {
            Start::Wrapped => self.truncated(Some(inherited), format!(
                "The history of {device} has lost its start: PyTorch kept only the last {}, so an \
                 earlier peak may have been higher. To keep more, give {call}() a larger max_entries.",
                if events == 1 { "event".into() } else { format!("{events} events") },
            )),
            Start::Unclear => self.truncated(Some(inherited), format!(
                "The history of {device} begins partway through the run, with {live} already live: \
                 recording started late, or max_entries dropped the oldest events. An earlier peak \
                 may have been higher."
            )),
            Start::Whole if events == 0 => self.notes.push(format!(
                "There is no history for {device}, so this is the state at the dump and not a true \
                 peak. To record one, call {call}() before the code of interest, or start the job \
                 with `memgauge run`."
            )),
            Start::Whole if inherited > 0 => self.notes.push(format!(
                "Recording on {device} began with {live} already live, which has no stacks."
            )),
            Start::Whole => {}
        }
    }

    /// `at_end` gives the requested bytes when the capture ends, and their largest holder.
    pub fn of_capture(
        trace: &Trace,
        info: &CaptureInfo,
        at_end: impl FnOnce() -> Option<(u64, Option<Holder>)>,
    ) -> Self {
        let mut gaps = Self { notes: info.metadata.missing.clone(), ..Self::default() };
        let notes = trace.facts.iter().filter(|((_, key), _)| key.starts_with(fact::NOTE_PREFIX));
        gaps.notes.extend(notes.map(|(_, note)| note.clone()));
        let place = after_steps(trace.steps.count());
        gaps.ending_note = ending_note(info.ending, &place);
        gaps.notes.extend(gaps.ending_note.clone());
        match info.ending {
            Ending::Closed(Outcome::GaveUp) => gaps.truncated(None, format!(
                "The capture ended early, {place}: the recorder had to stop, and its warning says why. \
                 The job went on unrecorded."
            )),
            Ending::Closed(_) | Ending::Running => {}
            Ending::Abrupt if info.exits.process == Exit::Code(0) => {}
            Ending::Abrupt => gaps.findings.push(killed(info, &place, at_end())),
            Ending::Unfinished => gaps.truncated(None, format!(
                "The capture ended early, {place}: this file is a copy of one that was not closed. \
                 Either it was copied or compressed while the job ran, or the job had been killed.{}",
                held_at_end(at_end()).2,
            )),
            Ending::WriteFailed => gaps.truncated(None, format!(
                "The capture ended early, {place}: it could no longer be written, as on a full disk. \
                 The job went on unrecorded."
            )),
            Ending::Cut if info.damaged => {}
            Ending::Cut => gaps.truncated(None, format!(
                "The capture ended early, {place}: the file is cut off, as by an interrupted copy. \
                 This is everything before the cut."
            )),
        }

        let count =
            |of: fn(&DeviceTrace) -> u64| trace.devices.iter().map(of).fold(0, u64::saturating_add);
        let (kept, all) = (count(DeviceTrace::kept_event_count), count(DeviceTrace::event_count));
        if info.damaged {
            gaps.truncated(None, format!(
                "The capture is damaged, so its history ended early or has a gap. This is what passes \
                 its checksums: {kept} events."
            ));
        } else if let Some(why) = trace.fact(None, fact::GAP) {
            gaps.truncated(None, why.to_owned());
        } else if kept < all {
            let cause = if info.capped {
                format!("to stay under its size cap of {}", size::format(info.metadata.size_cap))
            } else {
                "as the disk fell behind or the file is damaged".to_owned()
            };
            let [kept, all] = [kept, all].map(memgauge_units::size::grouped);
            gaps.truncated(None, format!(
                "The capture holds {kept} of {all} events, {cause}. The peaks and the count of steps \
                 still cover the whole run."
            ));
        }
        gaps
    }
}

fn killed(info: &CaptureInfo, place: &str, at_end: Option<(u64, Option<Holder>)>) -> Finding {
    let how = match info.exits.process {
        Exit::Code(code) => format!("it called os._exit({code}), or a library exited for it"),
        exit @ Exit::Signal(_) => format!("it {}", describe(exit)),
        Exit::NotSeen | Exit::Gone => "it was killed, as by the kernel's OOM killer, a scheduler \
                                       or its parent, or it crashed or called os._exit"
            .to_owned(),
    };
    let (bytes, site, held) = held_at_end(at_end);
    let mut message = format!("Process {} ended abruptly {place}: {how}.{held}", info.metadata.pid);
    if info.exits.process == Exit::NotSeen && !source::is_local(&info.metadata) {
        message += " Nobody saw it end, so it may only be suspended, or cut off from this disk.";
    }
    Finding::new(FindingKind::Killed, bytes, site, message)
}

/// The bytes that were live at the end, their largest site, and sentences that say both.
fn held_at_end(at_end: Option<(u64, Option<Holder>)>) -> (Option<u64>, Option<Site>, String) {
    let Some((bytes, holder)) = at_end else { return Default::default() };
    let site = holder.and_then(|it| it.site);
    let mut message = format!(" Its tensors held {} then.", size::format(bytes));
    if let Some(site) = &site {
        message += &format!(" The most came from {}.", site.place());
    }
    (Some(bytes), site, message)
}
