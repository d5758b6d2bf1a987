//! A heat map of ranks by steps. Its size does not grow with the number of steps.

use memgauge_trace::{Device, Series, Trace, Usage, stat};
use serde::{Deserialize, Serialize};

use super::run::Run;
use crate::index::device::DeviceIndex;
use crate::index::outcome::ProcessEnd;

/// With more steps than this, each column shows the maximum of two steps, four steps and so on.
const MAX_COLUMNS: u64 = 256;

/// A figure that each step has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The peak of requested bytes.
    Requested,
    /// The peak of reserved bytes.
    Reserved,
    /// The host memory of the process.
    Host,
    /// The microseconds spent in Python's garbage collector.
    Pause,
    /// The microseconds that the step took.
    Duration,
}

const METRICS: [Metric; 5] =
    [Metric::Requested, Metric::Reserved, Metric::Host, Metric::Pause, Metric::Duration];

/// One metric, for the device that leads each rank.
#[derive(Debug, Clone, Serialize)]
pub struct Heat {
    /// The metrics that at least one rank has.
    pub metrics: Vec<Metric>,
    /// The steps in each column. Column `n` begins with step `n * width + 1`.
    pub width: u64,
    /// The last step of any rank.
    pub steps: u64,
    /// The ends of the colour scale. It leaves out the lowest tenth of the values, such as a warm-up.
    pub scale: [u64; 2],
    /// The ranks, in order.
    pub rows: Vec<HeatRow>,
}

/// One rank of a heat map.
#[derive(Debug, Clone, Serialize)]
pub struct HeatRow {
    /// The index of the rank's file among the run's.
    pub file: usize,
    /// Its rank as in `rank 3`, or the name of its file if the files are not the ranks of one job.
    pub name: String,
    /// The device that the values are from.
    pub device: String,
    /// The maximum in each column.
    pub values: Vec<Option<u64>>,
}

/// The columns of each metric for one device.
#[derive(Debug, Clone, Default)]
pub(super) struct StepFigures {
    steps: u64,
    columns: [Vec<Option<u64>>; METRICS.len()],
}

fn column_width(steps: u64) -> u64 {
    steps.div_ceil(MAX_COLUMNS).next_power_of_two()
}

/// Merges the columns of `steps` steps into those that `more_steps` steps have.
fn widened(columns: &[Option<u64>], steps: u64, more_steps: u64) -> Vec<Option<u64>> {
    let groups = columns.chunks((column_width(more_steps) / column_width(steps)) as usize);
    groups.map(|group| group.iter().copied().max().flatten()).collect()
}

impl StepFigures {
    pub fn of(index: &DeviceIndex<'_>) -> Self {
        let (mut figures, device) = (Self::default(), index.device());
        figures.add_recorded(index.trace, device);
        let is_recorded = index.trace.steps.series(Some(device), stat::PEAK_REQUESTED).is_some();
        let (mut from_events, after_last) = peaks_from_events(index, is_recorded);
        let last = figures.columns[Metric::Requested as usize].last().copied().flatten();
        let last = last.or(from_events[0].values.last().copied());
        // A step that was never finished counts if the job died in it, or if it is the highest so far.
        let has_failed = ProcessEnd::of(index.trace).is_some_and(|end| end.outcome().is_failure());
        if has_failed || Some(after_last.requested) > last {
            let number =
                index.steps.ends.last().map_or(0, |end| end.number).max(index.step_count());
            for (series, value) in
                from_events.iter_mut().zip([after_last.requested, after_last.reserved])
            {
                series.steps.push(number.saturating_add(1));
                series.values.push(value);
            }
        }
        figures.add(Metric::Requested, &from_events[0]);
        figures.add(Metric::Reserved, &from_events[1]);
        figures
    }

    /// Adds the steps that a trace has statistics for. Those that were added before change nothing.
    pub fn add_recorded(&mut self, trace: &Trace, device: Device) {
        let recorded = [
            (Metric::Requested, Some(device), stat::PEAK_REQUESTED),
            (Metric::Reserved, Some(device), stat::PEAK_RESERVED),
            (Metric::Host, None, stat::HOST_PROCESS),
            (Metric::Pause, None, stat::GC_PAUSE_US),
        ];
        for (metric, owner, name) in recorded {
            trace.steps.series(owner, name).inspect(|series| self.add(metric, series));
        }
        self.add(Metric::Duration, &durations(&trace.steps.end_times_us));
    }

    fn add(&mut self, metric: Metric, series: &Series) {
        let steps = series.steps.iter().fold(self.steps, |most, &step| most.max(step));
        let width = column_width(steps);
        for columns in self.columns.iter_mut().filter(|_| steps > self.steps) {
            *columns = widened(columns, self.steps, steps);
            columns.resize(steps.div_ceil(width) as usize, None);
        }
        self.steps = steps;
        for (&step, &value) in
            series.steps.iter().zip(&series.values).filter(|(step, _)| **step > 0)
        {
            let column = &mut self.columns[metric as usize][((step - 1) / width) as usize];
            *column = Some(value).max(*column);
        }
    }
}

/// The duration of each step whose previous step is known too.
fn durations(end_times: &Series) -> Series {
    let pairs = end_times.steps.windows(2).zip(end_times.values.windows(2));
    let known = pairs.filter(|(steps, times)| steps[1] - steps[0] == 1 && times[1] > times[0]);
    let (steps, values) = known.map(|(steps, times)| (steps[1], times[1] - times[0])).unzip();
    Series { steps, values }
}

/// The requested and the reserved peak of each step, and the peak after the last. If the steps' peaks
/// `are_recorded`, only the events after them are needed.
fn peaks_from_events(index: &DeviceIndex<'_>, are_recorded: bool) -> ([Series; 2], Usage) {
    let (mut ends, mut peaks) = (index.steps.ends.iter().peekable(), <[Series; 2]>::default());
    if are_recorded {
        let last_end = index.steps.ends.last().map_or(0, |end| end.moment);
        let (mut usage, mut peak) = (index.usage.at_end, index.usage.at_end);
        let events = index.history.stretches.last().into_iter().flat_map(|stretch| {
            stretch
                .events
                .iter()
                .rev()
                .take(stretch.end_ordinal().saturating_sub(last_end) as usize)
        });
        for event in events {
            usage.undo(index.device(), event);
            peak = peak.max(usage);
        }
        return (peaks, peak);
    }
    let mut peak = Usage::default();
    for stretch in &index.history.stretches {
        let mut usage = stretch.start.usage;
        peak = usage;
        for (count, event) in (1..).zip(stretch.events.iter()) {
            usage.apply(index.device(), event);
            peak = peak.max(usage);
            let moment = stretch.first_ordinal.saturating_add(count);
            while let Some(end) = ends.next_if(|end| end.moment <= moment) {
                for (series, value) in peaks.iter_mut().zip([peak.requested, peak.reserved]) {
                    series.steps.push(end.number);
                    series.values.push(value);
                }
                peak = usage;
            }
        }
    }
    (peaks, peak)
}

impl Run {
    /// The heat map of the ranks that were summarised with the figures of their steps.
    pub fn heat(&self, metric: Metric) -> Heat {
        let ranks = self.summaries.iter().enumerate().filter_map(|(file, summary)| {
            let lead = summary.lead()?;
            Some((file, &lead.report, lead.by_step.as_ref()?))
        });
        let names = self.process_names();
        let all_figures = ranks.clone().map(|(.., figures)| figures);
        let steps = all_figures.clone().map(|figures| figures.steps).max().unwrap_or(0);
        let rows = ranks.map(|(file, report, figures)| {
            let values = widened(&figures.columns[metric as usize], figures.steps, steps);
            HeatRow { file, name: names[file].clone(), device: report.device.to_string(), values }
        });
        let rows: Vec<_> = rows.collect();
        let mut values: Vec<_> = rows.iter().flat_map(|row| row.values.iter().flatten()).collect();
        values.sort_unstable();
        let scale =
            [values.get(values.len() / 10), values.last()].map(|end| end.map_or(0, |it| **it));
        let is_known = |&metric: &Metric| {
            all_figures.clone().any(|it| it.columns[metric as usize].iter().any(Option::is_some))
        };
        let metrics = METRICS.into_iter().filter(is_known).collect();
        Heat { metrics, width: column_width(steps), steps, scale, rows }
    }
}
