//! Host memory that keeps growing: in the process, or in its data-loader workers.

use memgauge_trace::{Device, Series, Trace, stat};
use memgauge_units::size::format;

use crate::{Finding, FindingKind, counted};

/// Less growth than this is lost in the noise of the C library's allocator.
const ENOUGH: u64 = 100 << 20;

/// A step's number, the bytes in question, and those of the process and its workers together.
type Reading = (u64, u64, u64);

pub fn find(trace: &Trace) -> Vec<Finding> {
    let series = |device, name| trace.steps.series(device, name);
    let at = |series: Option<&Series>, step: u64| {
        let row = series?.steps.binary_search(&step).ok()?;
        Some(series?.values[row])
    };
    let Some(process) = series(None, stat::HOST_PROCESS) else { return Vec::new() };
    let (mut own, mut workers) = (Vec::<Reading>::new(), Vec::<Reading>::new());
    let (mut most_workers, mut latest) = (0, None);
    for (&step, &bytes) in process.steps.iter().zip(&process.values) {
        let theirs = at(series(None, stat::HOST_WORKERS), step).unwrap_or(0);
        // A reading is repeated until the next has been taken.
        if latest.replace((bytes, theirs)) == Some((bytes, theirs)) {
            continue;
        }
        // Growth in tensors is a leak, and is reported as one.
        let tensors = at(series(Some(Device::CPU), stat::PEAK_REQUESTED), step).unwrap_or(0);
        let together = bytes.saturating_add(theirs).saturating_sub(tensors);
        own.push((step, bytes.saturating_sub(tensors), together));
        let count = at(series(None, stat::WORKERS), step).unwrap_or(0);
        if count > most_workers {
            (most_workers, workers) = (count, Vec::new());
        }
        if count == most_workers && count > 0 {
            workers.push((step, theirs, together));
        }
    }

    let last = |name| series(None, name).and_then(|it| it.values.last().copied());
    let limit = series(None, stat::HOST_USED)
        .and_then(|it| it.values.iter().max())
        .zip(last(stat::HOST_LIMIT));
    let against = limit.map(|(&used, limit)| {
        format!(" The host had up to {} in use, of a limit of {}.", format(used), format(limit))
    });
    let finding = |who: String, (from, to): (Reading, Reading), advice: &str| {
        let message = format!(
            "{who} grew from {} to {} of host memory (PSS) between steps {} and {}.{} {advice}",
            format(from.1),
            format(to.1),
            from.0,
            to.0,
            against.as_deref().unwrap_or_default(),
        );
        Finding::new(FindingKind::HostGrowth, Some(to.1 - from.1), None, message)
    };
    let pid = trace.capture().map_or(0, |it| it.metadata.pid);
    let of_workers = climb(&workers).map(|it| {
        let who = format!("The {} of process {pid}", counted(most_workers, "data-loader worker"));
        finding(who, it, "A forked worker copies each page of Python objects that it reads, so keep the dataset's index in arrays or tensors, not in lists or dicts.")
    });
    // A page that the workers copy also stops being shared for their parent.
    let is_its_own = |&(from, to): &(Reading, Reading)| {
        let theirs = to.2.saturating_sub(to.1).saturating_sub(from.2.saturating_sub(from.1));
        (to.1 - from.1).saturating_sub(theirs / most_workers.max(1)) >= ENOUGH
    };
    let of_process = steady(&own).filter(is_its_own).map(|it| {
        finding(
            format!("Apart from its tensors, process {pid}"),
            it,
            "If it is Python objects, tracemalloc can say where. If not, it may be a native library's \
             cache, such as oneDNN's, which keeps a CPU kernel for each new shape.",
        )
    });
    of_workers.into_iter().chain(of_process).collect()
}

/// Whether the pair shows growth, and not only shared pages counted differently after a fork.
fn has_grown(from: Reading, to: Reading) -> bool {
    to.1.saturating_sub(from.1).min(to.2.saturating_sub(from.2)) >= ENOUGH.max(from.1 / 10)
}

/// The largest rise by three readings or more. Workers start afresh in each epoch.
fn climb(readings: &[Reading]) -> Option<(Reading, Reading)> {
    let runs = readings.chunk_by(|a, b| b.1 >= a.1 - a.1 / 20);
    let rises = runs.filter_map(|run| {
        let rises =
            run.windows(2).filter(|it| it[1].1 > it[0].1.saturating_add(ENOUGH / 20)).count();
        let is_gradual = rises >= 2 || run.len() >= 20 && steady(run).is_some();
        is_gradual.then_some((run[0], *run.iter().max_by_key(|it| it.1)?))
    });
    rises.filter(|it| has_grown(it.0, it.1)).max_by_key(|it| it.1.1 - it.0.1)
}

/// Growth in each third of the readings after the first few, at their lowest.
fn steady(readings: &[Reading]) -> Option<(Reading, Reading)> {
    let settled = readings.get((readings.len() / 10).max(1)..).filter(|it| it.len() >= 4)?;
    let lowest_from = |place: usize| settled[place..].iter().copied().min_by_key(|it| it.1);
    let [a, b, c, d] = [0, 1, 2, 3].map(|third| lowest_from((settled.len() - 1) * third / 3));
    let (a, b, c, d) = (a?, b?, c?, d?);
    let share = (d.1 - a.1) / 8;
    (has_grown(a, d) && [b.1 - a.1, c.1 - b.1, d.1 - c.1].iter().all(|&it| it >= share))
        .then_some((a, d))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(mib: &[u64]) -> Vec<Reading> {
        (1..).zip(mib).map(|(step, mib)| (step, mib << 20, mib << 20)).collect()
    }

    #[test]
    fn a_process_that_settles_or_jumps_once_is_not_growing() {
        assert!(steady(&readings(&[100, 500, 560, 620, 690, 750, 800])).is_some());
        assert!(steady(&readings(&[100, 500, 900, 910, 905, 911, 912])).is_none());
        assert!(steady(&readings(&[500, 500, 501, 502, 503, 504, 990])).is_none());
    }

    #[test]
    fn workers_are_judged_by_each_epoch_and_not_by_their_start() {
        let found = climb(&readings(&[300, 400, 500, 300, 450, 600, 600])).unwrap();
        assert_eq!((found.0.0, found.1.1 >> 20), (4, 600));
        assert!(climb(&readings(&[100, 400, 401, 402, 100, 400, 401])).is_none());
    }
}
