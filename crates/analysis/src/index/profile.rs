//! The two pictures of a report: the memory within the peak's step, and each step's own peak.

use memgauge_trace::{DeviceTrace, stat};

use super::device::DeviceIndex;

/// The most values in a picture.
const WIDTH: usize = 40;

/// The most requested bytes in each equal share of the step, or of the loop's iteration, that has the
/// peak. It is empty if the history is not divided into either.
pub fn around_peak(index: &DeviceIndex<'_>) -> Vec<u64> {
    let (history, peak) = (index.history, index.usage.highest);
    let (stretch, moment) = (&history.stretches[peak.stretch], peak.moment(history));
    let iterations = index.calls.loops().into_iter().flat_map(|found| found.starts);
    let bounds: Vec<_> = index.steps.ends.iter().map(|end| end.moment).chain(iterations).collect();
    let row = |moment: &u64| {
        moment.saturating_sub(stretch.first_ordinal).min(stretch.events.len() as u64) as usize
    };
    let first = bounds.iter().filter(|&&bound| bound < moment).max().map_or(0, row);
    let end =
        bounds.iter().filter(|&&bound| bound >= moment).min().map_or(stretch.events.len(), row);
    let mut usage = stretch.start.usage;
    let levels = stretch.events.iter().take(if bounds.is_empty() { 0 } else { end }).map(|event| {
        usage.apply(history.device, event);
        usage.requested
    });
    shrink(&levels.skip(first).collect::<Vec<_>>())
}

/// The peak of each step, or the highest among each equal share of the steps if there are many.
pub fn step_peaks(index: &DeviceIndex<'_>) -> Vec<u64> {
    match index.trace.steps.series(Some(index.device()), stat::PEAK_REQUESTED) {
        Some(peaks) => shrink(&peaks.values),
        None => {
            shrink(&peaks_between(index.history, index.steps.ends.iter().map(|end| end.moment)))
        }
    }
}

fn peaks_between(history: &DeviceTrace, ends: impl Iterator<Item = u64>) -> Vec<u64> {
    let (mut ends, mut peaks, mut peak) = (ends.peekable(), Vec::new(), 0);
    for stretch in &history.stretches {
        let mut usage = stretch.start.usage;
        let mut moment = stretch.first_ordinal;
        for event in stretch.events.iter() {
            moment = moment.saturating_add(1);
            usage.apply(history.device, event);
            peak = peak.max(usage.requested);
            match ends.peek() {
                Some(&end) if end > moment => {}
                Some(_) => {
                    peaks.extend(ends.next().map(|_| std::mem::replace(&mut peak, usage.requested)))
                }
                None => return peaks,
            }
        }
    }
    peaks
}

/// Keeps the highest value of each of at most [`WIDTH`] equal shares.
fn shrink(values: &[u64]) -> Vec<u64> {
    let count = values.len().min(WIDTH);
    let share = |at: usize| &values[at * values.len() / count..(at + 1) * values.len() / count];
    (0..count).filter_map(|at| share(at).iter().copied().max()).collect()
}
