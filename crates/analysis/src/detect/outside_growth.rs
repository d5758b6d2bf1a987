//! Memory outside PyTorch's allocator that keeps growing, as that of NCCL or of another library.

use memgauge_trace::{Device, stat};

use super::Detector;
use super::host_growth::{Reading, Rise, steady_rise};
use crate::index::device::DeviceIndex;
use crate::index::outside;

#[derive(Debug, Clone)]
pub struct OutsideGrowth {
    pub device: Device,
    pub rise: Rise,
    /// Whether other processes on the device account for most of it.
    pub is_of_other_processes: bool,
    pub steps_until_full: Option<u64>,
}

impl Detector for OutsideGrowth {
    fn on_device(index: &DeviceIndex<'_>) -> Vec<Self> {
        let (trace, device) = (index.trace, index.device());
        let readings =
            outside::readings(trace, device).map(|(step, bytes)| Reading::new(step, bytes));
        let Some(rise) = steady_rise(&readings.collect::<Vec<_>>()) else { return Vec::new() };
        let others = trace.steps.series(Some(device), stat::OTHER_PROCESSES);
        let at = |step| {
            others.and_then(|it| it.values[..it.steps.partition_point(|&it| it <= step)].last())
        };
        let of_others =
            at(rise.to.step).zip(at(rise.from.step)).map(|(to, from)| to.saturating_sub(*from));
        vec![Self {
            device,
            rise,
            is_of_other_processes: of_others > Some(rise.bytes() / 2),
            steps_until_full: index.headroom().and_then(|room| rise.steps_to_fill(room)),
        }]
    }

    fn kind(&self) -> &'static str {
        "outside_growth"
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.rise.bytes())
    }
}
