//! An allocator that keeps giving its whole cache back in order to serve a request.

use foldhash::HashMap;
use memgauge_trace::{Action, StackId};
use memgauge_units::size;

use crate::meaning::Meanings;
use crate::site::Sites;
use crate::view::View;
use crate::{Finding, FindingKind, counted, total};

/// Once or twice is how a job settles in.
const THRASHING: u64 = 3;

/// A retry releases segments and takes a new one in one call, so all have the same stack. The job's
/// own `empty_cache()` has another.
pub fn find(view: &View<'_>, sites: &mut Sites<'_>, meanings: &Meanings<'_>) -> Option<Finding> {
    let mut by_stack = HashMap::<StackId, (u64, u64)>::default();
    for stretch in view.history.stretches.iter().filter(|_| meanings.has_stacks) {
        let (events, actions) = (&stretch.events, stretch.events.actions());
        let is_release = |action| matches!(action, Action::SegmentFree | Action::SegmentUnmap);
        for row in 1..actions.len() {
            if matches!(actions[row], Action::SegmentAlloc | Action::SegmentMap)
                && is_release(actions[row - 1])
            {
                let stack = events.get(row).stack;
                let released =
                    (0..row).rev().map(|it| events.get(it)).take_while(|it| is_release(it.action));
                if released.clone().all(|it| it.stack == stack) {
                    let sum = by_stack.entry(stack).or_default();
                    *sum = (sum.0 + 1, sum.1.saturating_add(total(released.map(|it| it.size))));
                }
            }
        }
    }
    let seen = total(by_stack.values().map(|it| it.0));
    // PyTorch's own count is of the whole process, and has one for each failure too.
    let counts = view.trace.steps.series(Some(view.history.device), "num_alloc_retries");
    let ends =
        counts.and_then(|it| Some((*it.values.first()?, *it.values.last()?, *it.steps.last()?)));
    let retries = match ends {
        // It is not read at every step.
        Some((_, 0, step)) if step == view.trace.steps.count() => 0,
        Some((first, last, _)) => {
            seen.max(last.saturating_sub(first).saturating_sub(view.scan.ooms))
        }
        None => seen,
    };
    let bytes = total(by_stack.values().map(|it| it.1));
    let site = by_stack
        .into_iter()
        .max_by_key(|&(stack, sum)| (sum, stack))
        .and_then(|it| sites.site(it.0));
    let message = format!(
        "The allocator of {} ran out of room {} and gave back its cache{}. Each time stalls the device, \
         and a slightly larger batch would fail.{}",
        view.history.device,
        counted(retries, "time"),
        if bytes > 0 { format!(", {} in all", size::format(bytes)) } else { String::new() },
        site.as_ref()
            .map(|it| format!(" It was most often for {}.", it.place()))
            .unwrap_or_default(),
    );
    (retries >= THRASHING).then(|| Finding::new(FindingKind::Retries, Some(bytes), site, message))
}
