//! PyTorch's memory snapshots: read from a pickle, JSON or an HTML page, and written as a pickle.
//!
//! Files are untrusted. Nothing in one is ever run, and each refusal names its cause.

mod convert;
mod error;
mod heap;
mod history;
mod html;
mod json;
mod pickle;
mod sniff;
mod value;
mod words;
mod write;

use std::io::Read;

pub use error::Error;
use heap::Heap;
use memgauge_trace::Trace;
use sniff::Format;
pub use write::{replace, save, write};

/// Reads a snapshot that is not compressed, or is trusted.
pub fn read(input: impl Read) -> Result<Trace, Error> {
    read_stored(input, &|| u64::MAX)
}

/// Reads a snapshot in one pass. Its format is told from its first bytes.
///
/// `stored` gives the bytes taken from the disk so far, by which the memory for it is limited.
pub fn read_stored(mut input: impl Read, stored: &dyn Fn() -> u64) -> Result<Trace, Error> {
    let mut start = Vec::new();
    input.by_ref().take(sniff::LEN).read_to_end(&mut start)?;
    let (format, skip) = sniff::format(&start)?;
    let mut input = start[skip..].chain(input);
    let mut heap = Heap::default();
    let root = match format {
        Format::Pickle => pickle::read(&mut input, &mut heap, stored)?,
        Format::Json => json::read(&mut input, &mut heap, stored)?,
        Format::Html => pickle::read(&mut html::embedded_pickle(&mut input)?, &mut heap, stored)?,
    };
    // A compressed file's checksum comes last, so corruption only shows once it has been read.
    std::io::copy(&mut input, &mut std::io::sink())?;
    convert::trace(heap, root)
}
