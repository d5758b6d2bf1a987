//! The memory of a device that is in use outside PyTorch's allocator, from step to step.

use memgauge_trace::{Device, Trace, stat};

/// A smaller change is lost among the kernels that CUDA loads as they are first used.
const MIN_JUMP: u64 = 128 << 20;

/// A sudden rise.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Jump {
    /// The step at whose end it was first seen.
    pub step: u64,
    pub bytes: u64,
}

/// Each step that has a reading, with its bytes.
pub fn readings(trace: &Trace, device: Device) -> impl Iterator<Item = (u64, u64)> + Clone {
    let series = trace.steps.series(Some(device), stat::OUTSIDE).into_iter();
    series.flat_map(|series| series.steps.iter().copied().zip(series.values.iter().copied()))
}

/// The latest reading at the end of `step` or before it.
pub fn at_step(trace: &Trace, device: Device, step: u64) -> Option<u64> {
    let series = trace.steps.series(Some(device), stat::OUTSIDE)?;
    series.values[..series.steps.partition_point(|&it| it <= step)].last().copied()
}

/// The rises to a level that was never reached before. The readings of the device and of the allocator
/// are not from one instant, so a rise that is gone at the next new reading does not count.
pub fn jumps(trace: &Trace, device: Device) -> Vec<Jump> {
    let mut levels: Vec<_> = readings(trace, device).collect();
    levels.dedup_by_key(|&mut (_, bytes)| bytes);
    let (mut jumps, mut highest) = (Vec::new(), levels.first().map_or(0, |&(_, bytes)| bytes));
    for (row, &(step, bytes)) in levels.iter().enumerate() {
        let lasting = levels.get(row + 1).map_or(bytes, |&(_, next)| next.min(bytes));
        let rise = lasting.saturating_sub(highest);
        jumps.extend((rise >= MIN_JUMP).then_some(Jump { step, bytes: rise }));
        highest = highest.max(lasting);
    }
    jumps
}
