use std::collections::BTreeMap;

use crate::Device;

/// Names of the per-step statistics that memgauge itself relies on.
pub mod stat {
    /// A device's events from the start of the recording to the end of the step.
    pub const EVENTS: &str = "events";
    /// Requested bytes at the end of the step.
    pub const REQUESTED: &str = "requested";
    /// The most requested bytes during the step.
    pub const PEAK_REQUESTED: &str = "peak_requested";
    /// Reserved bytes at the end of the step.
    pub const RESERVED: &str = "reserved";
    /// The most reserved bytes during the step.
    pub const PEAK_RESERVED: &str = "peak_reserved";
    /// Microseconds that Python's collector ran during the step. It belongs to no device.
    pub const GC_PAUSE_US: &str = "gc_pause_us";
    /// The most bytes that a device's allocator could hold.
    pub const LIMIT: &str = "limit";
    /// Bytes in use on a device outside its allocator.
    pub const OUTSIDE: &str = "outside";
    /// The part of [`OUTSIDE`] that other processes hold.
    pub const OTHER_PROCESSES: &str = "other_processes";
    /// Page-locked host memory. This statistic and those below belong to no device.
    pub const PINNED: &str = "pinned";
    /// The process's proportional set size.
    pub const HOST_PROCESS: &str = "host_process";
    /// The total proportional set size of the process's data-loader workers.
    pub const HOST_WORKERS: &str = "host_workers";
    /// The number of data-loader workers.
    pub const WORKERS: &str = "workers";
    /// The bytes that count against [`HOST_LIMIT`].
    pub const HOST_USED: &str = "host_used";
    /// The tightest limit on host memory.
    pub const HOST_LIMIT: &str = "host_limit";
}

/// One statistic over the steps that have it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Series {
    /// Step numbers, ascending.
    pub steps: Vec<u64>,
    /// The value at each of those steps.
    pub values: Vec<u64>,
}

/// Finished steps, numbered from 1, with their statistics. A size cap can leave gaps.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Steps {
    /// When each step ended, in microseconds since the Unix epoch.
    pub end_times_us: Series,
    series: BTreeMap<Option<Device>, BTreeMap<String, Series>>,
}

impl Steps {
    /// The number of finished steps, including those that the size cap removed.
    pub fn count(&self) -> u64 {
        self.end_times_us.steps.last().copied().unwrap_or(0)
    }

    /// Adds a step whose number is above [`Self::count`].
    pub fn push(&mut self, number: u64, end_time_us: u64) {
        self.end_times_us.steps.push(number);
        self.end_times_us.values.push(end_time_us);
    }

    /// Gives the latest step a statistic of `device`, or of the process if that is `None`.
    pub fn set(&mut self, device: Option<Device>, name: &str, value: u64) {
        let number = self.count();
        let by_name = self.series.entry(device).or_default();
        let series = match by_name.get_mut(name) {
            Some(series) => series,
            None => by_name.entry(name.to_owned()).or_default(),
        };
        series.steps.push(number);
        series.values.push(value);
    }

    /// Drops the oldest values of any statistic that has more than twice `count`.
    pub fn keep_latest(&mut self, count: usize) {
        let statistics = self.series.values_mut().flat_map(BTreeMap::values_mut);
        for series in
            statistics.chain([&mut self.end_times_us]).filter(|it| it.steps.len() / 2 > count)
        {
            series.values.drain(..series.steps.len() - count);
            series.steps.drain(..series.steps.len() - count);
        }
    }

    /// One statistic, if any step has it.
    pub fn series(&self, device: Option<Device>, name: &str) -> Option<&Series> {
        self.series.get(&device)?.get(name)
    }

    /// Every statistic, with its device and name.
    pub fn all_series(&self) -> impl Iterator<Item = (Option<Device>, &str, &Series)> {
        self.series.iter().flat_map(|(&device, by_name)| {
            by_name.iter().map(move |(name, series)| (device, name.as_str(), series))
        })
    }

    /// The step during which `device` had its event number `ordinal`, counted from 0.
    ///
    /// An event after the last finished step belongs to the unfinished step. The result is `None`
    /// if the step cannot be determined.
    pub fn step_of(&self, device: Device, ordinal: u64) -> Option<u64> {
        let Some(ends) = self.series(Some(device), stat::EVENTS) else {
            return (self.count() > 0).then(|| self.count().saturating_add(1));
        };
        let row = ends.values.partition_point(|&events| events <= ordinal);
        let next = row.checked_sub(1).map(|before| ends.steps[before].saturating_add(1));
        match (next, ends.steps.get(row).copied()) {
            (Some(next), Some(step)) => (next == step).then_some(step),
            // The event is before the device's first known step. Either the device came into use in
            // that step, or the size cap removed the earlier steps.
            (None, Some(step)) => {
                let kept_before = self.end_times_us.steps.binary_search(&step.saturating_sub(1));
                (step == 1 || kept_before.is_ok()).then_some(step)
            }
            (next, None) => next,
        }
    }
}

/// One run of Python's garbage collector.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GcPause {
    /// When it began, in microseconds since the Unix epoch.
    pub start_us: u64,
    /// How long it took.
    pub duration_us: u64,
    /// The oldest generation that it examined.
    pub generation: u8,
    /// How many objects it freed.
    pub collected: u64,
    /// Whether code requested the collection, as with `gc.collect()`. It is set only for full
    /// collections.
    pub asked: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_belongs_to_the_step_that_ends_after_it() {
        let mut steps = Steps::default();
        assert_eq!(steps.step_of(Device::CPU, 0), None);
        for (number, events) in [(1, 10), (2, 20), (7, 70)] {
            steps.push(number, 0);
            steps.set(Some(Device::CPU), stat::EVENTS, events);
        }
        let found = [0, 9, 10, 19, 20, 70].map(|ordinal| steps.step_of(Device::CPU, ordinal));
        assert_eq!(found, [Some(1), Some(1), Some(2), Some(2), None, Some(8)]);
    }
}
