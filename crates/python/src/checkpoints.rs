//! What a dry run asks before it lets a file be written.

use memgauge_policy::checkpoint;
use pyo3::prelude::*;

/// `start` is the file's first 512 bytes, if it exists.
#[pyfunction]
pub fn is_weights(name: &str, start: &[u8]) -> bool {
    checkpoint::is_weights(name) || memgauge_snapshot::is_checkpoint(start)
}

#[pyfunction]
pub fn is_checkpoint_companion(name: &str) -> bool {
    checkpoint::is_companion(name)
}

#[pyfunction]
pub fn is_checkpoint_folder(name: &str) -> bool {
    checkpoint::is_numbered_folder(name)
}

#[pyfunction]
pub fn may_be_weights(name: &str) -> bool {
    checkpoint::may_be_weights(name)
}
