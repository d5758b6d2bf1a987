//! What is on an NVIDIA GPU besides PyTorch's allocator, from NVML.
//!
//! Unlike the CUDA runtime, NVML makes no context and knows nothing of streams. So any thread may
//! ask it, even while the job captures a graph.

use memgauge_recorder as recorder;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Room {
    /// What the allocator holds, and what is free.
    pub claimable: u64,
    pub other_processes: Option<u64>,
}

/// `index` is the device's number in this process.
pub fn read(nvml: &Nvml, index: u8, uuid: &str) -> Option<Room> {
    let device = ["GPU", "MIG"]
        .iter()
        .find_map(|kind| nvml.device_by_uuid(format!("{kind}-{uuid}")).ok())?;
    let reserved = || Some(recorder::cuda_usage().iter().find(|it| it.0 == index)?.1.reserved);
    // The two figures must be of one moment, and the job goes on allocating.
    let claimable = (0..4).find_map(|_| {
        let (before, free) = (reserved()?, device.memory_info().ok()?.free);
        (reserved()? == before).then_some(before + free)
    })?;
    Some(Room { claimable, other_processes: other_processes(&device) })
}

/// In a container NVML gives the host's process ids, and then we cannot tell which is ours.
fn other_processes(device: &Device<'_>) -> Option<u64> {
    let processes = device.running_compute_processes().ok()?;
    let (ours, others): (Vec<_>, Vec<_>) =
        processes.iter().partition(|it| it.pid == std::process::id());
    let used = others.iter().map(|it| match it.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    });
    ours.first().and(used.sum())
}
