//! The capture as a file: its name, its proportions, its making and its closing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use memgauge_policy::size::MIN_CAP;
use memgauge_trace::capture::{Header, Position, Status};
use memgauge_trace::{Metadata, Rank};

use super::drain::Opened;
use super::guarded::Guarded;
use super::ring::{self, Consumer, Producer};
use crate::fault;

/// Where and how to write a capture.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The folder, which is made if need be.
    pub folder: PathBuf,
    /// The rank, if it is known yet.
    pub rank: Option<Rank>,
    /// The process. Its `size_cap` bounds the file, and is raised to [`MIN_CAP`] if below.
    pub metadata: Metadata,
}

#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    cap: u64,
    pub ring_len: u32,
    pub page_len: u32,
    /// The raw bytes after which a stretch ends. Its list of live blocks may take as many again.
    pub stretch_budget: u64,
}

impl Geometry {
    /// Even uncompressed, a stretch then takes at most an eighth of the cap, and the ring another.
    pub fn of(cap: u64) -> Self {
        let cap = cap.max(MIN_CAP);
        Self {
            cap,
            ring_len: 1 << (cap / 8).min(2 << 20).ilog2(),
            page_len: (cap / 512).min(64 << 10) as u32,
            stretch_budget: (cap / 16).min(8 << 20),
        }
    }
}

pub struct CaptureFile {
    pub path: PathBuf,
    pub geometry: Geometry,
    file: Guarded,
    header: Header,
    pages_start: u64,
    /// The end of the furthest chunk, from `pages_start`.
    pages_len: u64,
}

pub fn create(settings: Settings) -> io::Result<(CaptureFile, Opened, Consumer)> {
    let Settings { folder, rank, mut metadata } = settings;
    let geometry = Geometry::of(metadata.size_cap);
    metadata.size_cap = geometry.cap;
    if fault::injected("slow-disk") {
        std::thread::sleep(std::time::Duration::from_secs(3));
    }
    fs::create_dir_all(&folder)?;
    let (path, mut file) = create_new(&folder, rank, &metadata)?;
    // Some file systems have no locks. Readers then cannot tell a running job from a killed one.
    let lock = OpenOptions::new().write(true).open(&path).ok().filter(|it| it.try_lock().is_ok());

    let Geometry { ring_len, page_len, .. } = geometry;
    let status = Status { rank, ..Status::default() };
    let mut header = Header {
        ring_len,
        page_len,
        committed: Position::default(),
        stage: Vec::new(),
        status,
        metadata,
    };
    let (producer, consumer) =
        lay_out(&mut file, &mut header).inspect_err(|_| _ = fs::remove_file(&path))?;
    let pages_start = header.encode().len() as u64 + u64::from(header.ring_len);
    let lock = lock.and_then(|it| Guarded::new(it).ok());
    let (opened, file) = (Opened { path: path.clone(), lock, producer }, Guarded::new(file)?);
    Ok((CaptureFile { path, geometry, file, header, pages_start, pages_len: 0 }, opened, consumer))
}

/// Process ids come round again, in containers every time, so a name may need a number.
fn create_new(
    folder: &Path,
    rank: Option<Rank>,
    metadata: &Metadata,
) -> io::Result<(PathBuf, File)> {
    let rank = rank.map(|it| format!("rank{}-", it.rank)).unwrap_or_default();
    let host = metadata.host.split('.').next().unwrap_or_default();
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let mut attempt = 1;
    loop {
        let again = if attempt > 1 { format!("-{attempt}") } else { String::new() };
        let path = folder.join(format!("{rank}{host}-{}{again}.memgauge", metadata.pid));
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
            result => return result.map(|file| (path, file)),
        }
    }
}

/// Writes the header and maps the ring. Where mapping fails, the ring stays out of the file.
fn lay_out(file: &mut File, header: &mut Header) -> io::Result<(Producer, Consumer)> {
    let mut bytes = header.encode();
    let (start, len) = (bytes.len(), header.ring_len as usize);
    // Real zeros, synced, claim the space now. A hole would be a SIGBUS later on a full disk.
    bytes.resize(start + len, 0);
    file.write_all(&bytes)?;
    match file.sync_data() {
        Err(error)
            if !matches!(
                error.kind(),
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported
            ) =>
        {
            return Err(error);
        }
        _ => {}
    }
    if !fault::injected("mmap")
        && let Ok(ends) = ring::new(Some(file), start, len)
    {
        return Ok(ends);
    }
    header.ring_len = 0;
    header.metadata.missing.push(
        "The file could not be mapped, so if the job was killed its last 50 ms are missing.".into(),
    );
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&header.encode())?;
    ring::new(None, start, len)
}

impl CaptureFile {
    pub fn has_ring(&self) -> bool {
        self.header.ring_len > 0
    }

    /// How many pages fit under the cap.
    pub fn page_count(&self) -> u64 {
        self.geometry.cap.saturating_sub(self.pages_start) / u64::from(self.geometry.page_len)
    }

    pub fn write_in_pages(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.pages_len = self.pages_len.max(at + bytes.len() as u64);
        self.write_at(self.pages_start + at, bytes)
    }

    fn write_at(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.file.get()?;
        file.seek(SeekFrom::Start(at))?;
        file.write_all(bytes)
    }

    pub fn update_status(&mut self, change: impl FnOnce(&mut Status)) -> io::Result<()> {
        let before = self.header.status;
        change(&mut self.header.status);
        if self.header.status == before {
            return Ok(());
        }
        self.write_at(Status::AT as u64, &self.header.status.encode())
    }

    pub fn mark_failed(&mut self) {
        _ = self.update_status(|status| status.write_failed = true);
    }

    pub fn close(&mut self) -> io::Result<()> {
        let len = self.pages_start + self.pages_len;
        self.update_status(|status| status.closed_len = len)?;
        if !self.path.try_exists()? {
            return Err(io::Error::other("it was deleted or moved while it was being written"));
        }
        // The ring is dead weight now. That is worth a copy only while it is much of the file.
        let ring_len = u64::from(self.header.ring_len);
        if self.pages_len < 8 * ring_len && 2 * len - ring_len <= self.geometry.cap {
            let name = self.path.file_name().unwrap_or_default().to_string_lossy();
            let temporary = self.path.with_file_name(format!(".{name}.tmp"));
            // The file is whole as it is, so failing here loses nothing.
            if self
                .copy_without_ring(&temporary)
                .and_then(|()| fs::rename(&temporary, &self.path))
                .is_err()
            {
                _ = fs::remove_file(temporary);
            }
        }
        Ok(())
    }

    fn copy_without_ring(&mut self, to: &Path) -> io::Result<()> {
        let mut header = Header { ring_len: 0, ..self.header.clone() };
        header.status.closed_len = header.encode().len() as u64 + self.pages_len;
        let mut copy = File::create_new(to)?;
        copy.write_all(&header.encode())?;
        let mut file = self.file.get()?;
        file.seek(SeekFrom::Start(self.pages_start))?;
        io::copy(&mut file.take(self.pages_len), &mut copy)?;
        copy.sync_data()
    }
}
