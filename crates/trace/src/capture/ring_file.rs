//! The file in shared memory that holds a running process's newest records.
//!
//! It has the capture's own layout up to the end of the ring, followed by the capture's path. The
//! recorder holds an exclusive lock on it from before it has a header. If the process is killed,
//! the file stays, and whoever finds it first moves its records into the capture.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::header::read_up_to;
use super::{Amendment, Header, Position};
use crate::{Exit, FileIdentity, Metadata};

/// The prefix of each ring file's name. The leading dot protects the file from `rm /dev/shm/*`.
pub const NAME_PREFIX: &str = ".memgauge-ring-";

/// A ring file whose capture cannot be found is kept until it is this old, because the capture may
/// have been moved.
const ORPHAN_AGE: Duration = Duration::from_secs(600);

const MAX_PATH_LEN: u32 = 4096;

/// The records that may not be in the capture's pages yet.
#[derive(Debug)]
pub struct RingContents {
    pub(super) committed: Position,
    pub(super) stage: Vec<u8>,
    pub(super) ring: Vec<u8>,
}

/// A ring file, as it was at one moment.
#[derive(Debug)]
pub struct RingFile {
    path: PathBuf,
    status: fs::Metadata,
    metadata: Metadata,
    capture_path: PathBuf,
    /// Whether the recorder holds its lock. It is `None` if the file system cannot tell.
    pub(super) is_locked: Option<bool>,
    pub(super) ring_contents: RingContents,
}

impl RingFile {
    /// The ring file of the capture that has this `metadata`, if it is on this machine.
    pub fn of(metadata: &Metadata) -> Option<Self> {
        Self::read(Path::new(metadata.ring_file.as_ref()?)).filter(|it| it.metadata == *metadata)
    }

    /// Whether the recorder holds the lock on that ring file, if that can be told.
    pub(super) fn is_locked(metadata: &Metadata) -> Option<bool> {
        let (_, _, header, is_locked) = Self::open(Path::new(metadata.ring_file.as_ref()?))?;
        is_locked.filter(|_| header.metadata == *metadata)
    }

    /// The path may come from a capture, which is untrusted. So this opens only a regular file
    /// whose name starts with [`NAME_PREFIX`].
    fn open(path: &Path) -> Option<(File, fs::Metadata, Header, Option<bool>)> {
        let has_our_name = path.file_name()?.to_str()?.starts_with(NAME_PREFIX);
        let status = path.symlink_metadata().ok().filter(|it| has_our_name && it.is_file())?;
        let mut file = File::open(path).ok()?;
        // A file with no header may be one that its recorder is about to lock.
        let (header, _) = Header::read(&mut file).ok()??;
        let is_locked = match file.try_lock_shared() {
            Ok(()) => Some(false),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        };
        Some((file, status, header, is_locked))
    }

    fn read(path: &Path) -> Option<Self> {
        // The lock is tested before the records are read, so those of a dead process are final.
        let (mut file, status, _, is_locked) = Self::open(path)?;
        io::Seek::rewind(&mut file).ok()?;
        let (Header { committed, stage, ring_len, metadata, .. }, _) =
            Header::read(&mut file).ok()??;
        let ring = read_up_to(&mut file, ring_len).ok()?;
        let capture_path =
            String::from_utf8(read_up_to(&mut file, MAX_PATH_LEN).ok()?).ok()?.into();
        let ring_contents = RingContents { committed, stage, ring };
        Some(Self {
            path: path.to_owned(),
            status,
            metadata,
            capture_path,
            is_locked,
            ring_contents,
        })
    }

    /// If the recorded process is dead, moves the records into the capture at `path` and removes
    /// the ring file.
    pub fn drain_into(&self, path: &Path) -> io::Result<()> {
        if self.is_locked != Some(false) {
            return Ok(());
        }
        let mut capture = Amendment::open(path, &self.metadata)?;
        let identity = FileIdentity::of(&capture.file.metadata()?);
        if !self.metadata.original.is_some_and(|it| it.is_same_file(identity)) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "the file is a copy of the capture",
            ));
        }
        if capture.header.is_open() {
            capture.store(&self.ring_contents)?;
            if capture.header.exits.process == Exit::NotSeen {
                capture.set_process_exit(Exit::Gone)?;
            }
        }
        fs::remove_file(&self.path)
    }

    fn is_old(&self) -> bool {
        self.status.modified().is_ok_and(|it| it.elapsed().is_ok_and(|age| age > ORPHAN_AGE))
    }
}

/// Drains the ring files that dead processes left in `folder`, so that they do not fill it.
pub fn drain_all(folder: &Path) {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    for ring in entries.filter_map(|entry| RingFile::read(&entry.path())) {
        if ring.drain_into(&ring.capture_path).is_err() && ring.is_old() {
            _ = fs::remove_file(&ring.path);
        }
    }
}
