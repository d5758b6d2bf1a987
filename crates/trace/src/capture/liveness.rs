//! Finds out whether the recorder of a capture that is not closed is still running.
//!
//! It does not rely on locks in the output folder. SMB refuses writes beside a lock, and Lustre with
//! `localflock` does not show a lock to other machines.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use super::Header;
use super::ring_file::{RingContents, RingFile};
use crate::{Exit, FileIdentity};

/// A recorder writes to its capture at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(10);

/// A capture that is unchanged for this long has no recorder. By default, NFS may hold a write back
/// for 30 seconds on one machine, and then cache the file's time for 60 more on another.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(180);

/// What is known about the recorder of a capture. By default, nothing is known.
#[derive(Debug, Default)]
pub struct RecorderState {
    pub(super) is_alive: Option<bool>,
    pub(super) ring_contents: Option<RingContents>,
}

impl RecorderState {
    /// Whether the recorder of `file` is known to be running. This reads none of its records.
    pub(super) fn is_alive(file: &File, header: &Header) -> bool {
        let has_exited = header.exits.process != Exit::NotSeen;
        let is_locked = RingFile::is_locked(&header.metadata);
        !has_exited && is_locked.or_else(|| is_being_written(file, header)) == Some(true)
    }

    /// Looks for the recorder of `file`, which was opened at `path` and has this `header`.
    ///
    /// If the recorder died on this machine, its last records are moved into the file.
    pub fn find(path: &Path, file: &File, header: &Header) -> Self {
        let Some(ring) = RingFile::of(&header.metadata) else {
            return Self { is_alive: is_being_written(file, header), ring_contents: None };
        };
        // A failure is ignored, because this reader has the records even if it may not write to the
        // capture.
        _ = ring.drain_into(path);
        let is_alive = ring.is_locked.or_else(|| is_being_written(file, header));
        Self { is_alive, ring_contents: Some(ring.ring_contents) }
    }
}

/// Returns `None` for a copy of a capture, because a copy does not show what happened after it was
/// made.
fn is_being_written(file: &File, header: &Header) -> Option<bool> {
    let status = file.metadata().ok().filter(|it| it.is_file())?;
    let Some(original) = header.metadata.original else { return is_locked(file) };
    let age = status.modified().ok()?.elapsed().unwrap_or_default();
    original.is_same_file(FileIdentity::of(&status)).then_some(age < HEARTBEAT_TIMEOUT)
}

/// A recorder that leaves `original` out of the metadata holds a lock on the capture instead.
fn is_locked(file: &File) -> Option<bool> {
    match file.try_lock_shared() {
        Ok(()) => file.unlock().ok().map(|()| false),
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
    }
}
