//! Ranks by steps, in memory that does not grow with the number of steps.

use memgauge_trace::{Series, Usage, stat};
use serde::{Deserialize, Serialize};

use crate::Run;
use crate::view::View;

/// Past so many, steps are taken in twos, fours and so on, by their maximum.
const MAX_COLUMNS: u64 = 256;

/// A figure of each step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The most requested bytes.
    Requested,
    /// The most reserved bytes.
    Reserved,
    /// The host memory of the process.
    Host,
    /// Microseconds in Python's collector.
    Pause,
    /// Microseconds in all.
    Duration,
}

const METRICS: [Metric; 5] =
    [Metric::Requested, Metric::Reserved, Metric::Host, Metric::Pause, Metric::Duration];

/// One metric of every rank's lead device.
#[derive(Debug, Clone, Serialize)]
pub struct Heat {
    /// The metrics that some rank has.
    pub metrics: Vec<Metric>,
    /// Column `n` begins with step `n * width + 1`.
    pub width: u64,
    /// The last step of any rank.
    pub steps: u64,
    /// The ends of a colour scale, which leaves out the few lowest values, as of a warm-up.
    pub scale: [u64; 2],
    /// The ranks, in order.
    pub rows: Vec<HeatRow>,
}

/// One rank.
#[derive(Debug, Clone, Serialize)]
pub struct HeatRow {
    /// The place of its file among the run's.
    pub file: usize,
    /// Its rank.
    pub rank: u32,
    /// Its lead device.
    pub device: String,
    /// The most in each column.
    pub values: Vec<Option<u64>>,
}

#[derive(Debug)]
pub struct ByStep {
    steps: u64,
    columns: [Vec<Option<u64>>; METRICS.len()],
}

fn width(steps: u64) -> u64 {
    steps.div_ceil(MAX_COLUMNS).next_power_of_two()
}

impl ByStep {
    pub fn of(view: &View<'_>) -> Self {
        let (steps, device) = (&view.trace.steps, Some(view.history.device));
        let pairs = |series: Option<&Series>| -> Vec<_> {
            series
                .iter()
                .flat_map(|it| it.steps.iter().copied().zip(it.values.iter().copied()))
                .collect()
        };
        let [requested, reserved] = match steps.series(device, stat::PEAK_REQUESTED) {
            Some(_) => [stat::PEAK_REQUESTED, stat::PEAK_RESERVED]
                .map(|it| pairs(steps.series(device, it))),
            None => from_events(view),
        };
        let ends = pairs(Some(&steps.end_times_us));
        let durations = ends.windows(2).filter(|it| it[1].0 - it[0].0 == 1 && it[1].1 > it[0].1);
        let [host, pauses] =
            [stat::HOST_PROCESS, stat::GC_PAUSE_US].map(|it| pairs(steps.series(None, it)));
        let all = [
            requested,
            reserved,
            host,
            pauses,
            durations.map(|it| (it[1].0, it[1].1 - it[0].1)).collect(),
        ];

        let steps = all.iter().flatten().map(|it| it.0).max().unwrap_or(0);
        let columns = all.map(|values| {
            let mut columns = vec![None; steps.div_ceil(width(steps)) as usize];
            for (step, value) in values.into_iter().filter(|it| it.0 > 0) {
                let column = &mut columns[((step - 1) / width(steps)) as usize];
                *column = Some(value).max(*column);
            }
            columns
        });
        Self { steps, columns }
    }
}

/// The requested and the reserved peak of each step of a snapshot.
fn from_events(view: &View<'_>) -> [Vec<(u64, u64)>; 2] {
    let (mut ends, mut peaks) = (view.marks.ends.iter().peekable(), [Vec::new(), Vec::new()]);
    for stretch in &view.history.stretches {
        let (mut usage, mut peak) = (stretch.start.usage, Usage::default());
        for (row, event) in stretch.events.iter().enumerate() {
            usage.apply(view.history.device, event.action, event.size);
            peak = peak.max(usage);
            while let Some(end) =
                ends.next_if(|it| it.1 <= stretch.first_ordinal.saturating_add(row as u64 + 1))
            {
                peaks[0].push((end.0, peak.requested));
                peaks[1].push((end.0, peak.reserved));
                peak = usage;
            }
        }
    }
    peaks
}

impl Run {
    /// It has the ranks whose summaries have [`crate::Detail::steps`].
    pub fn heat(&self, metric: Metric) -> Heat {
        let ranks = self.summaries.iter().enumerate().filter_map(|(file, summary)| {
            let lead = summary.lead()?;
            Some((file, &lead.report, lead.by_step.as_ref()?))
        });
        let ranks: Vec<_> = ranks.collect();
        let steps = ranks.iter().map(|it| it.2.steps).max().unwrap_or(0);
        let row = |&(file, device, own): &(usize, &crate::DeviceReport, &ByStep)| {
            let groups =
                own.columns[metric as usize].chunks((width(steps) / width(own.steps)) as usize);
            let values = groups.map(|it| it.iter().copied().max().flatten()).collect();
            HeatRow { file, rank: device.rank, device: device.device_name(), values }
        };
        let rows: Vec<_> = ranks.iter().map(row).collect();
        let mut values: Vec<_> =
            rows.iter().flat_map(|it| it.values.iter().flatten().copied()).collect();
        values.sort_unstable();
        let scale =
            [values.get(values.len() / 10), values.last()].map(|it| it.copied().unwrap_or(0));
        let is_known = |it: &Metric| {
            ranks.iter().any(|rank| rank.2.columns[*it as usize].iter().any(Option::is_some))
        };
        Heat {
            metrics: METRICS.into_iter().filter(is_known).collect(),
            width: width(steps),
            steps,
            scale,
            rows,
        }
    }
}
