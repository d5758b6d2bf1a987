//! What `memgauge top` shows of each process. It needs no events, only totals and the latest steps.

use std::cmp::Reverse;

use memgauge_trace::{Device, Trace, stat};

use crate::index::device::headroom;
use crate::index::outcome::{Outcome, ProcessEnd};
use crate::index::usage::UsageScan;

/// A trend is judged over this many steps.
const TREND_STEPS: usize = 24;

/// A figure, and whether it has been rising.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gauge {
    /// Its latest value.
    pub bytes: u64,
    /// Whether its floor has risen in each third of the latest steps.
    pub is_rising: bool,
}

/// One process, and the device of it that has the most memory.
#[derive(Debug, Clone)]
pub struct RankStatus {
    /// Its rank, or 0 if it has none.
    pub rank: u32,
    /// The script or the module that it runs.
    pub program: String,
    /// That device.
    pub device: Device,
    /// Whether the process still runs, or how it ended.
    pub outcome: Outcome,
    /// The number of finished steps.
    pub steps: u64,
    /// What tensors ask for now. Its trend is that of the ends of steps.
    pub live: Gauge,
    /// The most that they have asked for.
    pub peak: Gauge,
    /// What the allocator holds now.
    pub reserved: Gauge,
    /// How much more the allocator could have held at its peak.
    pub headroom_bytes: Option<u64>,
    /// The memory of the device that is in use outside the allocator.
    pub outside: Option<Gauge>,
    /// The host memory of the process.
    pub host: Option<Gauge>,
    /// The longest time that one of the latest steps spent in the garbage collector.
    pub gc_pause_us: Option<u64>,
    /// The peak of each of the latest steps.
    pub step_peaks: Vec<u64>,
}

impl RankStatus {
    /// It is `None` for a process that has had no memory yet.
    pub fn of(trace: &Trace) -> Option<Self> {
        let scans = trace
            .devices
            .iter()
            .map(|history| (history.device, UsageScan::of(history, &trace.steps)));
        let (device, usage) =
            scans.max_by_key(|(it, usage)| (it.has_caching_allocator(), usage.peak.requested))?;
        let recent = |owner, name| {
            let values = trace.steps.series(owner, name).map_or(&[][..], |series| &series.values);
            &values[values.len().saturating_sub(TREND_STEPS)..]
        };
        let gauge = |bytes, name| Gauge { bytes, is_rising: is_rising(recent(Some(device), name)) };
        let sampled = |owner, name| {
            let values = recent(owner, name);
            Some(Gauge { bytes: *values.last()?, is_rising: is_rising(values) })
        };
        Some(Self {
            rank: trace.rank.map_or(0, |rank| rank.rank),
            program: trace.capture().map(|it| it.metadata.program.clone()).unwrap_or_default(),
            device,
            outcome: ProcessEnd::of(trace).map_or(Outcome::Unknown, |end| end.outcome()),
            steps: trace.steps.count(),
            live: gauge(usage.at_end.requested, stat::REQUESTED),
            peak: gauge(usage.peak.requested, stat::PEAK_REQUESTED),
            reserved: gauge(usage.at_end.reserved, stat::RESERVED),
            headroom_bytes: headroom(trace, device, usage.peak.reserved),
            outside: sampled(Some(device), stat::OUTSIDE),
            host: sampled(None, stat::HOST_PROCESS),
            gc_pause_us: recent(None, stat::GC_PAUSE_US).iter().max().copied(),
            step_peaks: recent(Some(device), stat::PEAK_REQUESTED).to_vec(),
        })
    }

    /// Whether the process has not ended.
    pub fn is_running(&self) -> bool {
        self.outcome == Outcome::Running
    }

    /// Whether any of its memory has been rising.
    pub fn is_growing(&self) -> bool {
        [Some(self.live), self.outside, self.host].iter().flatten().any(|gauge| gauge.is_rising)
    }

    /// The worst rank has the lowest key: one that failed, then one that leaks, then the fullest.
    pub fn order(&self) -> impl Ord + use<> {
        let is_on_accelerator = self.device.has_caching_allocator();
        let headroom = self.headroom_bytes.filter(|_| is_on_accelerator).unwrap_or(u64::MAX);
        let trouble =
            (self.outcome == Outcome::Failed, self.outcome.is_failure(), self.live.is_rising);
        (Reverse(trouble), headroom, Reverse(self.peak.bytes), self.rank)
    }
}

/// The lowest value of each third is compared, so that noise and a first step do not count.
fn is_rising(values: &[u64]) -> bool {
    let third = values.len() / 3;
    let floors = values.rchunks(third.max(1)).take(3).filter_map(|part| part.iter().min());
    matches!(floors.collect::<Vec<_>>()[..], [late, middle, early] if third >= 2 && late > middle && middle > early)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_floor_that_keeps_rising_is_a_trend() {
        assert!(is_rising(&[1, 9, 2, 9, 3, 9]));
        assert!(!is_rising(&[1, 5, 5, 5, 5, 5]));
        assert!(!is_rising(&[1, 2, 3, 4, 1, 2]));
        assert!(!is_rising(&[1, 2, 3]));
    }
}
