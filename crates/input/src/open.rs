//! Opens one file, whatever its compression and format.

use std::fs::{File, TryLockError};
use std::io::{self, Cursor, Read};
use std::path::Path;

use memgauge_trace::{Trace, capture};

use crate::Problem;

const MAX_LAYERS: usize = 4;

type Input<'a> = Box<dyn Read + 'a>;

pub fn trace(path: &Path, progress: &(dyn Fn(u64) + Sync)) -> Result<Trace, Problem> {
    let file = File::open(path)?;
    // A recorder holds the lock for as long as it lives. Ours goes when the file is closed.
    let writer_alive = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let (start, input) = decompressed(Box::new(Counted { file, progress }))?;
    if capture::has_magic(&start) {
        Ok(capture::read(input, writer_alive)?)
    } else {
        Ok(memgauge_snapshot::read(input)?)
    }
}

/// The first bytes of a file's content, and a reader of all of it.
pub fn peek(path: &Path) -> Result<(Vec<u8>, Input<'static>), Problem> {
    decompressed(Box::new(File::open(path)?))
}

fn decompressed(mut input: Input<'_>) -> Result<(Vec<u8>, Input<'_>), Problem> {
    for _ in 0..MAX_LAYERS {
        let mut start = Vec::new();
        input.by_ref().take(capture::MAGIC.len() as u64).read_to_end(&mut start)?;
        let whole = Cursor::new(start.clone()).chain(input);
        input = match start[..] {
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            // The second is a skippable frame, which parallel compressors put first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(whole)?)
            }
            _ => return Ok((start, Box::new(whole))),
        };
    }
    Err(Problem::Nested)
}

struct Counted<'a> {
    file: File,
    progress: &'a (dyn Fn(u64) + Sync),
}

impl Read for Counted<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(out)?;
        (self.progress)(count as u64);
        Ok(count)
    }
}
