//! Host memory that keeps growing, in the process or in its data-loader workers.

use memgauge_trace::{Device, Trace, fact, stat};

use super::Detector;
use super::causes::kept;
use crate::index::device::ProcessIndex;
use crate::index::site::Site;

/// Less growth than this is lost in the noise of the C library's allocator.
const MIN_GROWTH: u64 = 100 << 20;

/// A forked worker slowly copies the objects of the interpreter and of torch, which take less than this.
const INTERPRETER_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone)]
pub struct HostGrowth {
    pub pid: u32,
    /// The number of data-loader workers that grew, or `None` if the process itself did.
    pub workers: Option<u64>,
    pub rise: Rise,
    pub host: Option<HostUse>,
    /// The variable that keeps autograd graphs, as the capture describes it.
    pub holder_of_graphs: Option<String>,
    /// The line that adds to that variable. For workers, the line that fills the dataset's largest
    /// container.
    pub line: Option<Site>,
}

/// The most memory that the host had in use, and its limit.
#[derive(Debug, Clone, Copy)]
pub struct HostUse {
    pub peak_bytes: u64,
    pub limit_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Rise {
    pub from: Reading,
    pub to: Reading,
}

/// Proportional set sizes at one step, without the process's tensors.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub step: u64,
    /// The bytes of whichever is being judged: the process, or its workers.
    pub bytes: u64,
    /// The bytes of the process and its workers together.
    combined: u64,
}

#[derive(Default)]
struct Readings {
    process: Vec<Reading>,
    /// These are from the steps in which the most workers were running.
    workers: Vec<Reading>,
    worker_count: u64,
}

impl Detector for HostGrowth {
    fn on_process(process: &ProcessIndex<'_>) -> Vec<Self> {
        let (trace, readings) = (process.trace, Readings::of(process.trace));
        let values = |name| Some(&trace.steps.series(None, name)?.values);
        let host = || {
            let peak_bytes = *values(stat::HOST_USED)?.iter().max()?;
            Some(HostUse { peak_bytes, limit_bytes: *values(stat::HOST_LIMIT)?.last()? })
        };
        let pid = trace.capture().map_or(0, |capture| capture.metadata.pid);
        let holder = trace.holders().find(|holder| holder.keeps_graphs);
        let sites = process.devices.first().map(|index| index.sites);
        let found = |workers: Option<u64>, rise| Self {
            pid,
            workers,
            rise,
            host: host(),
            holder_of_graphs: holder.map(|holder| holder.description.to_owned()),
            line: sites.and_then(|sites| match workers {
                Some(_) => {
                    let attribute = format!("self.{}", trace.fact(None, fact::DATASET_CONTAINER)?);
                    let assigns = |code: &str| {
                        code.strip_prefix(&attribute)
                            .is_some_and(|rest| rest.starts_with(" = ") || rest.starts_with(':'))
                    };
                    sites.find_line(None, assigns)
                }
                None => kept::storing_line(holder?.path, None, sites),
            }),
        };

        // When the workers copy a page, their parent's share of that page grows too.
        let is_own_growth = |Rise { from, to }: &Rise| {
            let of_workers = |reading: &Reading| reading.combined.saturating_sub(reading.bytes);
            let per_worker =
                of_workers(to).saturating_sub(of_workers(from)) / readings.worker_count.max(1);
            (to.bytes - from.bytes).saturating_sub(per_worker) >= MIN_GROWTH
        };
        let has_large_container = trace.fact(None, fact::DATASET_CONTAINER).is_some();
        let of_workers = largest_gradual_rise(&readings.workers).filter(|rise| {
            has_large_container || rise.bytes() / readings.worker_count >= INTERPRETER_BYTES
        });
        let of_process = steady_rise(&readings.process).filter(is_own_growth);
        let of_workers = of_workers.map(|rise| found(Some(readings.worker_count), rise));
        of_workers.into_iter().chain(of_process.map(|rise| found(None, rise))).collect()
    }

    fn kind(&self) -> &'static str {
        "host_growth"
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.rise.bytes())
    }

    fn site(&self) -> Option<&Site> {
        self.line.as_ref()
    }
}

/// How fast the process grows apart from its tensors, if it does so steadily.
pub fn bytes_per_step(trace: &Trace) -> Option<u64> {
    let rise = steady_rise(&Readings::of(trace).process)?;
    rise.bytes().checked_div(rise.to.step - rise.from.step)
}

impl Readings {
    fn of(trace: &Trace) -> Self {
        let mut readings = Self::default();
        let Some(process) = trace.steps.series(None, stat::HOST_PROCESS) else { return readings };
        let value = |device, name, step: u64| {
            let series = trace.steps.series(device, name);
            series.and_then(|it| Some(it.values[it.steps.binary_search(&step).ok()?])).unwrap_or(0)
        };
        let mut previous = None;
        for (&step, &own) in process.steps.iter().zip(&process.values) {
            let workers = value(None, stat::HOST_WORKERS, step);
            // Each step repeats the latest reading until a new one has been taken.
            if previous.replace((own, workers)) == Some((own, workers)) {
                continue;
            }
            // Growth in tensors is a leak, and is reported as one.
            let tensors = value(Some(Device::CPU), stat::PEAK_REQUESTED, step);
            let combined = own.saturating_add(workers).saturating_sub(tensors);
            readings.process.push(Reading { step, bytes: own.saturating_sub(tensors), combined });
            let count = value(None, stat::WORKERS, step);
            if count > readings.worker_count {
                (readings.worker_count, readings.workers) = (count, Vec::new());
            }
            if count == readings.worker_count && count > 0 {
                readings.workers.push(Reading { step, bytes: workers, combined });
            }
        }
        readings
    }
}

impl Reading {
    /// A reading of memory that no other process shares.
    pub fn new(step: u64, bytes: u64) -> Self {
        Self { step, bytes, combined: bytes }
    }
}

impl HostGrowth {
    /// How many more steps the host has room for. Workers start anew in each epoch, so theirs is open.
    pub fn steps_until_full(&self) -> Option<u64> {
        let host = self.host.filter(|_| self.workers.is_none())?;
        self.rise.steps_to_fill(host.limit_bytes.saturating_sub(host.peak_bytes))
    }
}

impl Rise {
    /// How many steps it takes at this rate to use up `room`.
    pub fn steps_to_fill(&self, room: u64) -> Option<u64> {
        room.checked_div(self.bytes().checked_div(self.to.step.saturating_sub(self.from.step))?)
    }

    pub fn bytes(&self) -> u64 {
        self.to.bytes.saturating_sub(self.from.bytes)
    }

    /// The combined size must grow too. If not, shared pages are only being counted differently.
    fn is_growth(&self) -> bool {
        let combined = self.to.combined.saturating_sub(self.from.combined);
        self.bytes().min(combined) >= MIN_GROWTH.max(self.from.bytes / 10)
    }
}

/// The largest rise over three readings or more. Workers are restarted in each epoch, so a fall of
/// over 5% starts a new rise.
fn largest_gradual_rise(readings: &[Reading]) -> Option<Rise> {
    let epochs = readings.chunk_by(|before, after| after.bytes >= before.bytes - before.bytes / 20);
    let rises = epochs.filter_map(|epoch| {
        let is_jump =
            |pair: &&[Reading]| pair[1].bytes > pair[0].bytes.saturating_add(MIN_GROWTH / 20);
        let jumps = epoch.windows(2).filter(is_jump).count();
        let is_gradual = jumps >= 2 || epoch.len() >= 20 && steady_rise(epoch).is_some();
        is_gradual.then_some(Rise { from: epoch[0], to: *epoch.iter().max_by_key(|it| it.bytes)? })
    });
    rises.filter(Rise::is_growth).max_by_key(Rise::bytes)
}

/// A rise that goes on in each third of the steps. The first tenth is left out as a warm-up, and only
/// memory that is never given back counts.
pub fn steady_rise(readings: &[Reading]) -> Option<Rise> {
    let (first, last) = (readings.first()?.step, readings.last()?.step);
    let warm_up = readings.partition_point(|it| it.step <= first + (last - first) / 10);
    let settled = readings.get(warm_up..).filter(|rest| rest.len() >= 4)?;
    let lowest_from = |third: u64| {
        let from = settled[0].step + (last - settled[0].step) / 3 * third;
        let row = settled.partition_point(|it| it.step <= from) - 1;
        settled[if third == 3 { settled.len() - 1 } else { row }..]
            .iter()
            .copied()
            .min_by_key(|it| it.bytes)
    };
    let floors = [lowest_from(0)?, lowest_from(1)?, lowest_from(2)?, lowest_from(3)?];
    let rise = Rise { from: floors[0], to: floors[3] };
    let is_steady = floors.windows(2).all(|pair| pair[1].bytes - pair[0].bytes >= rise.bytes() / 8);
    (rise.is_growth() && is_steady).then_some(rise)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(mib: &[u64]) -> Vec<Reading> {
        let reading =
            |(step, mib): (u64, &u64)| Reading { step, bytes: mib << 20, combined: mib << 20 };
        (1..).zip(mib).map(reading).collect()
    }

    #[test]
    fn a_process_that_settles_or_jumps_once_is_not_growing() {
        assert!(steady_rise(&readings(&[100, 500, 560, 620, 690, 750, 800])).is_some());
        assert!(steady_rise(&readings(&[100, 500, 900, 910, 905, 911, 912])).is_none());
        assert!(steady_rise(&readings(&[500, 500, 501, 502, 503, 504, 990])).is_none());
    }

    #[test]
    fn workers_are_judged_by_each_epoch_and_not_by_their_start() {
        let rise = largest_gradual_rise(&readings(&[300, 400, 500, 300, 450, 600, 600])).unwrap();
        assert_eq!((rise.from.step, rise.to.bytes >> 20), (4, 600));
        assert!(largest_gradual_rise(&readings(&[100, 400, 401, 402, 100, 400, 401])).is_none());
    }
}
