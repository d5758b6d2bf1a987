//! Opens one file, whatever its compression and format.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use memgauge_trace::capture::{Header, RecorderState};
use memgauge_trace::{Trace, capture};

use crate::archive::Archive;
use crate::{LogScanner, Problem};

const MAX_LAYERS: usize = 4;

/// The number of first bytes that tell what a file could be.
pub const START_LEN: u64 = capture::MAGIC.len() as u64;

/// The size that any file may decompress to.
const BASE_UNPACKED_LIMIT: u64 = 256 << 20;
/// The extra size allowed for each byte on disk. Real JSON has ratios of a few hundred.
const MAX_COMPRESSION_RATIO: u64 = 5000;

pub type Input<'a> = Box<dyn Read + 'a>;

/// Reads a file from the disk, or from `archive` if it is in one.
pub fn trace(
    path: &Path,
    archive: Option<&Archive>,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Trace, Problem> {
    let file = archive.is_none().then(|| File::open(path)).transpose()?;
    let find_recorder = |header: &Header| {
        file.as_ref().map(|file| RecorderState::find(path, file, header)).unwrap_or_default()
    };
    let input = match &file {
        Some(file) => Box::new(file),
        None => stored(path, archive)?,
    };
    let disk_bytes = &Cell::new(0);
    let (start, input) = decompressed(Box::new(ProgressReader { input, progress, disk_bytes }))?;
    let mut input = SizeLimitedReader { input, disk_bytes, unpacked: 0 };
    let read_snapshot =
        |input: &mut dyn Read| memgauge_snapshot::read_with_limit(input, &|| disk_bytes.get());
    let trace = match start[..] {
        _ if capture::has_magic(&start) => {
            capture::read(&mut input, find_recorder).map_err(Problem::from)
        }
        // Pickles and zip archives are never logs, and a checkpoint can be very large.
        [0x80, ..] | [b'P', b'K', ..] => read_snapshot(&mut input).map_err(Problem::from),
        // A log can start like JSON, and may be a pipe, so both readers take the same pass.
        _ => {
            let mut input = ScanningReader { input: &mut input, scanner: LogScanner::default() };
            read_snapshot(&mut input).map_err(|error| input.into_problem(error))
        }
    };
    if input.is_over_limit() { Err(Problem::DecompressionLimit) } else { trace }
}

struct ScanningReader<R> {
    input: R,
    scanner: LogScanner,
}

impl<R: Read> ScanningReader<R> {
    /// Reads the rest of a file that is no snapshot.
    fn into_problem(mut self, error: memgauge_snapshot::Error) -> Problem {
        use memgauge_snapshot::Error::{Checkpoint, Io, Limit, ProfilerTrace};
        if matches!(error, Checkpoint(_) | Io(_) | Limit(_) | ProfilerTrace) {
            return error.into();
        }
        // A log that is cut off still has the messages before the cut.
        _ = io::copy(&mut self, &mut io::sink());
        match self.scanner.finish() {
            failures if failures.is_empty() => error.into(),
            failures => Problem::Log(failures),
        }
    }
}

impl<R: Read> Read for ScanningReader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(out)?;
        self.scanner.push(&out[..count]);
        Ok(count)
    }
}

/// Returns the first decompressed bytes of a file, and a reader of its whole decompressed content.
pub fn peek<'a>(
    path: &Path,
    archive: Option<&'a Archive>,
) -> Result<(Vec<u8>, Input<'a>), Problem> {
    decompressed(stored(path, archive)?)
}

fn stored<'a>(path: &Path, archive: Option<&'a Archive>) -> io::Result<Input<'a>> {
    Ok(match archive {
        Some(archive) => Box::new(&**archive.files.get(path).ok_or(io::ErrorKind::NotFound)?),
        None => Box::new(File::open(path)?),
    })
}

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b])
}

/// The second pattern is a skippable frame, which parallel compressors put first.
fn is_zstd(start: &[u8]) -> bool {
    matches!(start, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

pub fn is_compressed(start: &[u8]) -> bool {
    is_gzip(start) || is_zstd(start)
}

fn decompressed(mut input: Input<'_>) -> Result<(Vec<u8>, Input<'_>), Problem> {
    for _ in 0..MAX_LAYERS {
        let mut start = Vec::new();
        input.by_ref().take(START_LEN).read_to_end(&mut start)?;
        let whole = Cursor::new(start.clone()).chain(input);
        input = match () {
            _ if is_gzip(&start) => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            _ if is_zstd(&start) => Box::new(zstd::Decoder::new(whole)?),
            _ => return Ok((start, Box::new(whole))),
        };
    }
    Err(Problem::Nested)
}

struct ProgressReader<'a> {
    input: Input<'a>,
    progress: &'a (dyn Fn(u64) + Sync),
    disk_bytes: &'a Cell<u64>,
}

impl Read for ProgressReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(out)?;
        (self.progress)(count as u64);
        self.disk_bytes.set(self.disk_bytes.get() + count as u64);
        Ok(count)
    }
}

pub struct SizeLimitedReader<'a> {
    pub input: Input<'a>,
    pub disk_bytes: &'a Cell<u64>,
    pub unpacked: u64,
}

impl SizeLimitedReader<'_> {
    pub fn is_over_limit(&self) -> bool {
        self.unpacked.saturating_sub(BASE_UNPACKED_LIMIT) / MAX_COMPRESSION_RATIO
            > self.disk_bytes.get()
    }
}

impl Read for SizeLimitedReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(out)?;
        self.unpacked += count as u64;
        if self.is_over_limit() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(count) }
    }
}
