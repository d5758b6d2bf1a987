//! Reads a run's folder from a zip or tar archive, without unpacking anything to disk.
//!
//! A compressed tar can only be read from its start. So the files that could be ours are taken in one
//! pass, and are kept in memory, compressed again.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use memgauge_trace::lock;

use crate::open::{self, SizeLimitedReader};
use crate::{Problem, folder};

/// The memory that the files of any archive may take, and the extra for each of its bytes.
const BASE_MEMORY_LIMIT: u64 = 256 << 20;
const MEMORY_PER_DISK_BYTE: u64 = 100;

/// A tar has its magic at this offset.
const TAR_MAGIC: (usize, &[u8]) = (257, b"ustar");

/// The archives that are still in use, so that a viewer does not read its own at each refresh.
static OPEN: Mutex<Vec<Weak<Archive>>> = Mutex::new(Vec::new());

/// The files of an archive that could be snapshots or captures.
pub struct Archive {
    path: PathBuf,
    /// The archive's length and time, by which a change shows.
    stamp: (u64, Option<SystemTime>),
    /// Each file's content as zstd. Its path is that of the archive, followed by its name in there.
    pub files: BTreeMap<PathBuf, Box<[u8]>>,
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(out)
    }
}

impl Archive {
    /// Opens the archive that `path` names or leads into, if there is one.
    pub fn holding(path: &Path) -> Result<Option<Arc<Self>>, Problem> {
        let existing = path.ancestors().find_map(|it| Some((it, it.metadata().ok()?)));
        let Some((path, status)) = existing.filter(|(_, status)| status.is_file()) else {
            return Ok(None);
        };
        let stamp = (status.len(), status.modified().ok());
        let is_same = |it: &Arc<Self>| it.path == path && it.stamp == stamp;
        if let Some(known) = lock(&OPEN).iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(Some(known));
        }
        let mut packer = Packer {
            archive: Self { path: path.into(), stamp, files: BTreeMap::new() },
            unpacked: 0,
            memory_left: status
                .len()
                .saturating_mul(MEMORY_PER_DISK_BYTE)
                .saturating_add(BASE_MEMORY_LIMIT),
        };
        if !packer.add_all()? {
            return Ok(None);
        }
        let (archive, mut open) = (Arc::new(packer.archive), lock(&OPEN));
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&archive));
        Ok(Some(archive))
    }
}

struct Packer {
    archive: Archive,
    /// The bytes that the files of a zip have unpacked to so far.
    unpacked: u64,
    memory_left: u64,
}

impl Packer {
    /// Returns false if the file is no archive.
    fn add_all(&mut self) -> Result<bool, Problem> {
        // Whatever keeps the file from being read is reported when it is read as a snapshot.
        let Ok((_, mut input)) = open::peek(&self.archive.path, None) else { return Ok(false) };
        let (mut start, (magic_at, magic)) = (Vec::new(), TAR_MAGIC);
        _ = input.by_ref().take((magic_at + magic.len()) as u64).read_to_end(&mut start);
        let disk_bytes = &Cell::new(self.archive.stamp.0);
        if start.starts_with(b"PK") {
            self.add_zip(disk_bytes)
        } else if start.get(magic_at..) == Some(magic) {
            let input = Box::new(io::Cursor::new(start).chain(input));
            let mut input = SizeLimitedReader { input, disk_bytes, unpacked: 0 };
            let result = self.add_tar(&mut input);
            if input.is_over_limit() {
                Err(Problem::DecompressionLimit)
            } else {
                result.map(|()| true)
            }
        } else {
            Ok(false)
        }
    }

    fn add_tar(&mut self, input: &mut impl Read) -> Result<(), Problem> {
        for entry in tar::Archive::new(&mut *input).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                let (name, len) = (entry.path()?.into_owned(), entry.size());
                let mut content = entry.by_ref().take(len);
                if self.add(&name, &mut content)? && content.limit() > 0 {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
            }
        }
        // The checksum of the compression comes last.
        Ok(io::copy(input, &mut io::sink()).map(drop)?)
    }

    fn add_zip(&mut self, disk_bytes: &Cell<u64>) -> Result<bool, Problem> {
        let file = BufReader::new(File::open(&self.archive.path)?);
        let Ok(mut zip) = zip::ZipArchive::new(file) else { return Ok(false) };
        // `torch.save` writes a zip too, and gets an error of its own.
        if zip.file_names().next().is_some_and(|name| name.ends_with("/data.pkl")) {
            return Ok(false);
        }
        for index in 0..zip.len() {
            let file = zip.by_index(index).map_err(io::Error::from)?;
            // Some of Windows's tools write its own separator.
            let (name, is_file) = (file.name().replace('\\', "/"), file.is_file());
            let mut input =
                SizeLimitedReader { input: Box::new(file), disk_bytes, unpacked: self.unpacked };
            let result = if is_file { self.add(name.as_ref(), &mut input) } else { Ok(false) };
            if input.is_over_limit() {
                return Err(Problem::DecompressionLimit);
            }
            self.unpacked = result.map(|_| input.unpacked)?;
        }
        Ok(true)
    }

    /// Keeps one file if it could be ours, and returns whether it did.
    fn add(&mut self, name: &Path, content: &mut impl Read) -> Result<bool, Problem> {
        let parts = name.components().filter(|part| matches!(part, Component::Normal(_)));
        let path = self.archive.path.join(PathBuf::from_iter(parts.clone()));
        let is_hidden =
            parts.map(Component::as_os_str).any(|it| it == "__MACOSX") || folder::is_hidden(&path);
        let mut start = Vec::new();
        content.take(open::START_LEN).read_to_end(&mut start)?;
        let is_wanted = folder::could_be_ours(&start)
            || open::is_compressed(&start)
            || folder::has_our_extension(&path);
        if is_hidden || !is_wanted {
            return Ok(false);
        }
        let mut packed = Vec::new();
        let encoder = zstd::stream::read::Encoder::new(start.as_slice().chain(content), 1)?;
        encoder.take(self.memory_left).read_to_end(&mut packed)?;
        self.memory_left =
            self.memory_left.saturating_sub((packed.len() + path.as_os_str().len()) as u64);
        if self.memory_left == 0 {
            return Err(Problem::ArchiveLimit);
        }
        self.archive.files.insert(path, packed.into());
        Ok(true)
    }
}
