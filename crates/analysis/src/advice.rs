//! What a report says to do about memory that is reserved and unused. A setting is replayed first.

use foldhash::HashMap;
use memgauge_trace::{Action, State};
use memgauge_units::size::format;
use serde::Serialize;

use crate::tune::{self, Candidate, SEARCH, Setup};
use crate::view::View;
use crate::{FindingKind, Oom, total};

/// A gap is worth a word from this size on, and from a fifth of what is reserved.
const LARGE_GAP: u64 = 128 << 20;

/// Something to change.
#[derive(Debug, Clone, Serialize)]
pub struct Advice {
    /// A value for the allocator's environment variable, under which the run has been replayed.
    pub setting: Option<String>,
    /// A stream on which cache is stranded.
    pub stream: Option<u64>,
    /// What the setting saves, or what is stranded.
    pub bytes: Option<u64>,
    /// The whole of it, in words.
    pub message: String,
}

pub fn find(view: &View<'_>, oom: Option<&Oom>, retries: bool) -> Vec<Advice> {
    let (peak, history) = (view.scan.peak, view.history);
    let is_fragmented = oom.is_some_and(|it| it.cause == FindingKind::OomFragmented);
    let has_gap = peak.reserved.saturating_sub(peak.requested) >= LARGE_GAP.max(peak.reserved / 5);
    if !history.device.caches() || !(is_fragmented || has_gap || retries) {
        return Vec::new();
    }
    let moment = view.scan.last_oom.map_or(view.scan.end.0, |it| it.0);
    let stranded = stranded(view, &moment.state(history), moment.ordinal(history));
    stranded.into_iter().chain(setting(view)).collect()
}

/// A quicker search than `tune`'s own.
fn setting(view: &View<'_>) -> Option<Advice> {
    let setup = Setup::new(view.trace, view.history, &view.scan, None).ok()?;
    let replay = |text: &str, settings| {
        Candidate::new(text, setup.script.replay(settings, setup.fidelity.rules, setup.limits))
    };
    let (recorded, tried) = (setup.as_recorded(), setup.search(&SEARCH[..4]));
    // A replay that does not fail where the job did proves nothing.
    if recorded.oom != setup.fatal.is_some() {
        return None;
    }
    let afresh =
        if setup.script.starts_empty() { recorded.clone() } else { replay("", &setup.settings) };
    let mut candidates = vec![recorded];
    candidates.extend(tried.iter().map(|(text, settings)| replay(text, settings)));
    let (recorded, best) = (&candidates[0], tune::best(&candidates, &afresh));
    Some(Advice {
        setting: best.map(|it| it.setting.clone()),
        stream: None,
        bytes: best.map(|it| recorded.peak_reserved_bytes.saturating_sub(it.peak_reserved_bytes)),
        message: match best {
            Some(best) => setup.recommend(best, recorded, setup.limits),
            None => setup.despair(recorded, setup.limits),
        },
    })
}

/// Cached blocks serve only the stream that they were allocated on.
fn stranded(view: &View<'_>, state: &State, moment: u64) -> Option<Advice> {
    let lane =
        |id| Some(view.trace.lanes.get(id)).filter(|it| it.pool == (0, 0)).map(|it| it.stream);
    let mut unused = HashMap::<u64, u64>::default();
    for (_, segment) in state.segments.iter() {
        let sum = unused.entry(lane(segment.lane).unwrap_or(u64::MAX)).or_default();
        *sum = sum.saturating_add(segment.size);
    }
    for block in state.blocks.values() {
        unused
            .entry(lane(block.lane).unwrap_or(u64::MAX))
            .and_modify(|it| *it = it.saturating_sub(block.size));
    }
    unused.retain(|&stream, bytes| {
        stream != u64::MAX && *bytes >= (LARGE_GAP / 2).max(state.usage.reserved / 10)
    });

    // For each stream: its count of requests, and the moment of its last.
    let mut uses = HashMap::<u64, (u64, u64)>::default();
    for stretch in view.history.stretches.iter().filter(|_| !unused.is_empty()) {
        let events = (stretch.first_ordinal..moment).zip(stretch.events.iter());
        for (ordinal, event) in
            events.filter(|it| matches!(it.1.action, Action::Alloc | Action::Oom))
        {
            let used = uses.entry(view.trace.lanes.get(event.lane).stream).or_default();
            *used = (used.0 + 1, ordinal);
        }
    }
    let main = *uses.iter().max_by_key(|it| it.1)?.0;
    let since = total(uses.values().map(|it| it.0));
    let is_idle =
        |stream: &u64| uses.get(stream).is_none_or(|it| it.1 < moment / 2 || it.0 * 100 < since);
    let (stream, bytes) = unused
        .into_iter()
        .filter(|it| it.0 != main && is_idle(&it.0))
        .max_by_key(|it| (it.1, it.0))?;
    let message = format!(
        "{} of cache is stranded on stream {stream:#x} ({stream}), which has hardly been used since. No other \
         stream can have it. Call empty_cache() once after that work, or allocate on the main stream.",
        format(bytes),
    );
    Some(Advice { setting: None, stream: Some(stream), bytes: Some(bytes), message })
}
