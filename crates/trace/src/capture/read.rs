use std::collections::BTreeMap;
use std::io::Read;

use super::assemble::Assembler;
use super::decode::Decoder;
use super::header::read_up_to;
use super::{
    Chunk, Error, Header, MAX_STRETCH_LEN, Position, Record, RecorderState, StreamKind, ring, stage,
};
use crate::{CaptureInfo, Ending, Exit, Exits, Metadata, Origin, Trace};

/// The compressed streams in the order in which they were written. Each maps part numbers to
/// payloads.
pub(super) type Streams = BTreeMap<(u32, StreamKind), BTreeMap<u32, Vec<u8>>>;

/// Any file may decompress to this many bytes of records.
const BASE_DECOMPRESSED_LEN: u64 = 16 << 20;

/// Each compressed byte allows this many more. The most regular jobs reach a ratio of 20.
const MAX_COMPRESSION_RATIO: u64 = 200;

/// Reads only the header, or gives `None` if the file is cut within it.
pub fn read_header(mut input: impl Read) -> Result<Option<Header>, Error> {
    Ok(Header::read(&mut input)?.map(|(header, _)| header))
}

/// Reads a capture in one pass, and keeps every complete record.
///
/// If the capture is not closed, `find_recorder` tells whether its recorder is still alive. One
/// pass is enough even while the recorder runs: bytes leave the ring only after they are in a page,
/// and the pages are read after the ring.
pub fn read(
    mut input: impl Read,
    find_recorder: impl FnOnce(&Header) -> RecorderState,
) -> Result<Trace, Error> {
    let Some((mut header, header_len)) = Header::read(&mut input)? else {
        let (metadata, ending, exits) = (Metadata::default(), Ending::Cut, Exits::default());
        let info = CaptureInfo { metadata, ending, exits, capped: false, damaged: false };
        return Ok(Trace { origin: Origin::Capture(info.into()), ..Trace::default() });
    };
    let recorder = if header.is_open() { find_recorder(&header) } else { RecorderState::default() };
    let mut ring = read_up_to(&mut input, header.ring_len)?;
    if let Some(ring_contents) = recorder.ring_contents.filter(|it| it.ring.len() == ring.len()) {
        (header.committed, header.stage, ring) =
            (ring_contents.committed, ring_contents.stage, ring_contents.ring);
    }
    let (mut streams, pages_len) = read_pages(&mut input, header.page_len)?;
    let reruns = streams.remove(&(0, StreamKind::Rerun)).unwrap_or_default();
    let reruns = reruns.values().filter_map(|json| serde_json::from_slice(json).ok()).collect();
    let unlimited = streams.remove(&(0, StreamKind::UnlimitedRun)).unwrap_or_default();
    let unlimited_capture = joined(&unlimited);
    // Adds the latest stretch, which begins at `begin` and goes on in the ring and on the stage.
    let add_latest = |assembler: &mut Assembler, mut bytes: Vec<u8>, begin: Position| {
        let (pages_end, end) = (begin.after(&bytes), header.committed);
        let rest =
            ring::recover(&ring, header.ring_len as usize, pages_end, end).unwrap_or_default();
        let stage = if pages_end.after(&rest) == end { &header.stage[..] } else { &[] };
        bytes.extend(rest);
        assembler.add(&bytes, stage::events(stage, end));
    };

    let mut assembler = Assembler::default();
    let latest = streams.keys().rfind(|(_, kind)| *kind == StreamKind::Stretch).copied();
    if latest.is_none() {
        add_latest(&mut assembler, Vec::new(), Position::default());
    }
    let compressed_len =
        streams.values().flat_map(BTreeMap::values).map(|part| part.len() as u64).sum::<u64>();
    let mut bytes_left = BASE_DECOMPRESSED_LEN + compressed_len * MAX_COMPRESSION_RATIO;
    for (key @ (stretch, _), parts) in streams {
        let bytes = decompress(&parts, bytes_left);
        bytes_left -= bytes.len() as u64;
        assembler.inconsistent |= bytes_left == 0;
        let begin = match Decoder::new(&bytes).next() {
            Some(Record::Begin { position, .. }) => Some(position),
            _ => (bytes.is_empty() && stretch == 0).then(Position::default),
        };
        match begin.filter(|_| Some(key) == latest) {
            Some(begin) => add_latest(&mut assembler, bytes, begin),
            None => assembler.add(&bytes, []),
        }
    }

    let status = header.status;
    let len = header_len + ring.len() as u64 + pages_len;
    let cut = len < status.closed_len || ring.len() < header.ring_len as usize;
    let ending = match assembler.outcome {
        _ if cut => Ending::Cut,
        _ if status.write_failed => Ending::WriteFailed,
        Some(outcome) => Ending::Closed(outcome),
        None if status.closed_len > 0 => Ending::Cut,
        None if header.exits.process != Exit::NotSeen => Ending::Abrupt,
        None => match recorder.is_alive {
            Some(true) => Ending::Running,
            Some(false) => Ending::Abrupt,
            None => Ending::Unfinished,
        },
    };
    let damaged = assembler.inconsistent || (ending == Ending::Cut && !cut);
    crate::generated_code::attribute(&mut assembler.trace);
    let Header { metadata, exits, .. } = header;
    let info = CaptureInfo { metadata, ending, exits, capped: status.capped, damaged };
    Ok(Trace {
        origin: Origin::Capture(info.into()),
        rank: status.rank,
        reruns,
        unlimited_capture,
        ..assembler.trace
    })
}

/// Reads stretches of raw records that never went into a file, oldest first.
pub fn read_stretches<'a>(stretches: impl IntoIterator<Item = &'a [u8]>) -> Trace {
    let mut assembler = Assembler::default();
    stretches.into_iter().for_each(|bytes| assembler.add(bytes, []));
    assembler.trace
}

fn read_pages(input: &mut impl Read, page_len: u32) -> std::io::Result<(Streams, u64)> {
    let (mut streams, mut len) = (Streams::new(), 0);
    loop {
        let page = read_up_to(input, page_len)?;
        len += page.len() as u64;
        for chunk in Chunk::all_in(&page) {
            let parts = streams.entry((chunk.stretch, chunk.kind)).or_default();
            parts.insert(chunk.part, chunk.payload.to_vec());
        }
        // Stopping at a short page keeps the pages aligned while the file grows.
        if page.len() < page_len as usize {
            return Ok((streams, len));
        }
    }
}

/// The payloads from part 0 up to the first missing part.
fn joined(parts: &BTreeMap<u32, Vec<u8>>) -> Vec<u8> {
    let consecutive = (0..).zip(parts).take_while(|(wanted, (part, _))| wanted == *part);
    consecutive.flat_map(|(_, (_, payload))| payload).copied().collect()
}

/// Decompresses a stream, to at most `bytes_left` bytes.
pub(super) fn decompress(parts: &BTreeMap<u32, Vec<u8>>, bytes_left: u64) -> Vec<u8> {
    let compressed = joined(parts);
    let mut bytes = Vec::new();
    if let Ok(decoder) = zstd::Decoder::with_buffer(&compressed[..]) {
        // An open or cut stream ends in an error, after all of its whole blocks.
        _ = decoder.take(bytes_left.min(MAX_STRETCH_LEN as u64)).read_to_end(&mut bytes);
    }
    bytes
}
