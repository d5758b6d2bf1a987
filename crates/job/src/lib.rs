//! What a `Session` decides and samples in the user's job: each step's metrics, windows and their
//! snapshots, the schedule of Python's collector, the searches for leaks and reference cycles, and
//! readings of the host and of NVML.

pub mod aggregate;
#[cfg(target_os = "linux")]
mod cgroup;
mod dumps;
pub mod gc;
mod holders;
#[cfg_attr(not(target_os = "linux"), path = "host_elsewhere.rs")]
mod host;
pub mod metrics;
mod nvml;
mod readings;
mod sampler;
mod step;
mod updates;
pub mod window;

pub use dumps::{Dumper, Target, save_history, unused_name};
pub use holders::{FoundHolder, HolderSearch};
pub use host::available_bytes as available_host_bytes;
use memgauge_trace::lock;
pub use readings::Readings;
pub use step::{DeviceFacts, Monitor, Step, lead_device};
pub use updates::{Update, UpdateGrouper};

use crate::gc::{Cause, DueCollection, Memory};

/// Reads the memory use that is compared with the collector's budget.
pub fn memory() -> Memory {
    Memory {
        process: host::private_bytes().unwrap_or(0),
        tensors: memgauge_recorder::tensor_bytes(),
    }
}

/// Reads [`memory`] after `collection` has run. If memory pressure caused the collection, this first
/// returns free memory to the system.
pub fn memory_after(collection: Option<DueCollection>) -> Memory {
    if collection.is_some_and(|collection| collection.cause == Cause::Pressure) {
        memgauge_recorder::return_free_memory();
    }
    memory()
}

/// Adds a note to the report if some of these CPU parameters lie in mapped files, which the
/// recorder does not count. Each block is an address and a size.
pub fn note_mapped_parameters(blocks: &[(u64, u64)]) {
    let bytes = host::mapped_bytes(blocks);
    if bytes > 0 {
        let note = format!(
            "{} of parameters on the CPU lay in mapped files, as from_pretrained() leaves them, and \
             are not counted.",
            memgauge_units::size::format(bytes),
        );
        let key = format!("{}mapped", memgauge_trace::fact::NOTE_PREFIX);
        memgauge_recorder::set_fact(None, &key, &note);
    }
}
