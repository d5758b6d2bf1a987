//! What runs beside the recorder in the user's job: the figures of each step, and snapshots.

#[cfg(target_os = "linux")]
mod cgroup;
mod dumps;
mod gpu;
#[cfg_attr(not(target_os = "linux"), path = "host_elsewhere.rs")]
mod host;
mod sampler;
mod step;

pub use dumps::{Dumper, Target, save_history, unused_name};
pub use step::{DeviceFacts, Monitor, Step, lead_device};

use std::sync::{Mutex, MutexGuard, PoisonError};

use memgauge_policy::gc::Memory;

/// What the collector's budget is held against.
pub fn memory() -> Memory {
    Memory {
        process: host::private_bytes().unwrap_or(0),
        tensors: memgauge_recorder::tensor_bytes(),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
