//! An allocator that keeps releasing its whole cache in order to serve a request.

use foldhash::HashMap;
use memgauge_trace::{Action, Device, StackId};

use super::Detector;
use crate::index::device::DeviceIndex;
use crate::index::site::Site;
use crate::index::{Tally, memory_cap, total};

/// One or two retries are normal while a job warms up.
const MIN_RETRIES: u64 = 3;

#[derive(Debug, Clone)]
pub struct Retries {
    pub device: Device,
    pub count: u64,
    pub released_bytes: u64,
    /// The line whose requests caused the most retries.
    pub site: Option<Site>,
}

impl Detector for Retries {
    fn on_device(index: &DeviceIndex<'_>) -> Vec<Self> {
        let by_stack = retries_by_stack(index);
        let count = combine_with_pytorchs_count(index, total(by_stack.values().map(|it| it.count)));
        let most_often = by_stack.iter().max_by_key(|&(stack, tally)| (tally, stack));
        Vec::from_iter((count >= MIN_RETRIES).then(|| Self {
            device: index.device(),
            count,
            released_bytes: total(by_stack.values().map(|tally| tally.bytes)),
            site: most_often.and_then(|(&stack, _)| index.sites.site(stack)),
        }))
    }

    fn kind(&self) -> &'static str {
        "retries"
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.released_bytes)
    }

    fn site(&self) -> Option<&Site> {
        self.site.as_ref()
    }
}

/// A retry releases segments and takes a new one within one call, so all those events have the same
/// stack. Segments that the job releases with `empty_cache()` have another stack.
fn retries_by_stack(index: &DeviceIndex<'_>) -> HashMap<StackId, Tally> {
    let mut by_stack = HashMap::<StackId, Tally>::default();
    let is_release = |action| matches!(action, Action::SegmentFree | Action::SegmentUnmap);
    // `cudnn.benchmark` empties the cache within one call too, but on a device that has room.
    let is_uncapped = index.history.simulated
        && memory_cap::recorded_bytes(index.trace, index.device()).is_none();
    let room = index.headroom().filter(|_| is_uncapped).unwrap_or(0);
    for stretch in index.history.stretches.iter().filter(|_| index.roles.has_stacks) {
        let (events, actions) = (&stretch.events, stretch.events.actions());
        for row in events.segment_rows().filter(|&row| row > 0) {
            if matches!(actions[row], Action::SegmentAlloc | Action::SegmentMap)
                && is_release(actions[row - 1])
                && events.get(row).size > room
            {
                let stack = events.get(row).stack;
                let earlier = (0..row).rev().map(|row| events.get(row));
                let releases = earlier.take_while(|event| is_release(event.action));
                if releases.clone().all(|event| event.stack == stack) {
                    by_stack.entry(stack).or_default().add(total(releases.map(|event| event.size)));
                }
            }
        }
    }
    by_stack
}

/// PyTorch's own counter also covers dropped events. It counts from the start of the process, counts
/// each failed request too, and is not read at every step.
fn combine_with_pytorchs_count(index: &DeviceIndex<'_>, seen: u64) -> u64 {
    let steps = &index.trace.steps;
    let Some(counter) = steps.series(Some(index.device()), "num_alloc_retries") else {
        return seen;
    };
    let (Some(&first), Some(&last)) = (counter.values.first(), counter.values.last()) else {
        return seen;
    };
    if last == 0 && counter.steps.last() == Some(&steps.count()) {
        return 0;
    }
    seen.max(last.saturating_sub(first).saturating_sub(index.usage.failures.len() as u64))
}
