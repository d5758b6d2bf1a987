//! Reads the memory snapshots that PyTorch writes, as a pickle, as JSON or inside an HTML page.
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

use std::io::Read;

pub use error::Error;
use heap::Heap;
use memgauge_trace::Trace;
use sniff::Format;

/// Reads a snapshot in one pass. Its format is told from its first bytes.
pub fn read(mut input: impl Read) -> Result<Trace, Error> {
    let mut start = Vec::new();
    input.by_ref().take(sniff::LEN).read_to_end(&mut start)?;
    let (format, skip) = sniff::format(&start)?;
    let mut input = start[skip..].chain(input);
    let mut heap = Heap::default();
    let root = match format {
        Format::Pickle => pickle::read(&mut input, &mut heap)?,
        Format::Json => json::read(&mut input, &mut heap)?,
        Format::Html => pickle::read(&mut html::embedded_pickle(&mut input)?, &mut heap)?,
    };
    // A compressed file's checksum comes last, so corruption only shows once it has been read.
    std::io::copy(&mut input, &mut std::io::sink())?;
    convert::trace(heap, root)
}
