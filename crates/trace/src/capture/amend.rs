//! Updates a capture with information that arrives after its recorder has stopped writing.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use super::ring_file::RingContents;
use super::{Chunk, Header, Status, StreamKind};
use crate::{Exit, Metadata, Rerun};

/// A capture that is open for changes to its header and its ring, and for additions at its end.
pub struct Amendment {
    pub(super) file: File,
    /// The header, as it was when the file was opened.
    pub header: Header,
    ring_at: u64,
}

impl Amendment {
    /// Opens the file at `path`, but only if it is the capture that has this `metadata`. The user
    /// may have put another file in its place.
    pub fn open(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        let mut file = OpenOptions::new().read(true).write(true).open(path)?;
        match Header::read(&mut file) {
            Ok(Some((header, ring_at))) if header.metadata == *metadata => {
                Ok(Self { file, header, ring_at })
            }
            _ => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "another file has replaced the capture",
            )),
        }
    }

    /// Records how the recorded process ended.
    pub fn set_process_exit(&mut self, exit: Exit) -> io::Result<()> {
        self.write_at(Header::PROCESS_EXIT_AT as u64, &exit.encode())
    }

    /// Records how the command of `memgauge run` ended.
    pub fn set_command_exit(&mut self, exit: Exit) -> io::Result<()> {
        self.write_at(Header::COMMAND_EXIT_AT as u64, &exit.encode())
    }

    /// Records that the recorder stopped because it could not write.
    pub fn set_write_failed(&mut self) -> io::Result<()> {
        let status = Status { write_failed: true, ..self.header.status };
        self.write_at(Status::AT as u64, &status.encode())
    }

    /// Adds what a device needed when the job was run again.
    pub fn add_rerun(&mut self, rerun: &Rerun) -> io::Result<()> {
        let payload = &serde_json::to_vec(rerun)?;
        let part = u32::from(rerun.device_index) | u32::from(rerun.has_other_guesses) << 8;
        self.add_page(Chunk { kind: StreamKind::Rerun, stretch: 0, part, payload })
    }

    /// Adds the whole capture of that run, unless this file would outgrow its size cap.
    pub fn add_unlimited_run(&mut self, capture: &[u8]) -> io::Result<()> {
        let page_len = self.header.page_len as usize;
        let parts = capture.chunks(page_len.saturating_sub(Chunk::OVERHEAD).max(1));
        // The file's last page is filled up first.
        let added = (parts.len() + 1).saturating_mul(page_len) as u64;
        if self.file.metadata()?.len().saturating_add(added) > self.header.metadata.size_cap {
            return Ok(());
        }
        (0..).zip(parts).try_for_each(|(part, payload)| {
            self.add_page(Chunk { kind: StreamKind::UnlimitedRun, stretch: 0, part, payload })
        })
    }

    /// Writes a chunk on a new page at the end of the file.
    fn add_page(&mut self, chunk: Chunk<'_>) -> io::Result<()> {
        let (page_len, pages_at) = (
            u64::from(self.header.page_len.max(1)),
            self.ring_at + u64::from(self.header.ring_len),
        );
        let pages_len = self.file.metadata()?.len().checked_sub(pages_at);
        let pages_len = pages_len.filter(|_| !self.header.is_open());
        let pages_len = pages_len.ok_or_else(|| io::Error::other("the capture is not closed"))?;
        let mut bytes = Vec::new();
        chunk.encode(&mut bytes);
        self.write_at(pages_at + pages_len.next_multiple_of(page_len), &bytes)
    }

    /// Stores the records that a dead process left in shared memory. The position is written last,
    /// so that a reader never looks for records that are not there yet.
    pub(super) fn store(&mut self, ring_contents: &RingContents) -> io::Result<()> {
        if self.file.metadata()?.len() < self.ring_at + ring_contents.ring.len() as u64 {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the capture is cut off"));
        }
        self.write_at(self.ring_at, &ring_contents.ring)?;
        self.write_at(Header::STAGE_AT as u64, &ring_contents.stage)?;
        self.write_at(Header::COMMITTED_AT as u64, &ring_contents.committed.to_word().to_le_bytes())
    }

    fn write_at(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(at))?;
        self.file.write_all(bytes)
    }
}
