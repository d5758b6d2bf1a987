use super::varint::Cursor;
use crate::coded_enum;

coded_enum! {
    /// What a compressed stream holds.
    pub enum StreamKind {
        /// Every record of a stretch.
        Stretch = 1,
        /// The steps and the long collector pauses of a stretch. They are kept after the size cap
        /// has removed the stretch.
        Digest = 2,
        /// A [`Rerun`](crate::Rerun) as JSON, not compressed. It is added after the capture is closed.
        Rerun = 3,
        /// The whole capture of that second run, which had no limit. It is not compressed again.
        UnlimitedRun = 4,
    }
}

/// A checksummed piece of a compressed stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk<'a> {
    /// The kind of stream.
    pub kind: StreamKind,
    /// The number of the stretch that the stream belongs to, counted from 0.
    pub stretch: u32,
    /// The chunk's index in the stream, counted from 0.
    pub part: u32,
    /// The next bytes of the stream's zstd frame.
    pub payload: &'a [u8],
}

impl<'a> Chunk<'a> {
    /// Bytes that a chunk adds to its payload.
    pub const OVERHEAD: usize = 17;

    /// Appends the chunk to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0; 4]);
        out.push(self.kind as u8);
        for word in [self.stretch, self.part, self.payload.len() as u32] {
            out.extend(word.to_le_bytes());
        }
        out.extend(self.payload);
        let checksum = crc32fast::hash(&out[start + 4..]);
        out[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
    }

    /// The stretch, the kind and the part of the chunk that `bytes` begin with, unchecked.
    pub(super) fn head(bytes: &[u8]) -> Option<(u32, StreamKind, u32)> {
        let mut cursor = Cursor(bytes.get(4..)?);
        let kind = StreamKind::from_code(cursor.byte()?)?;
        let mut word = || cursor.array().map(u32::from_le_bytes);
        Some((word()?, kind, word()?))
    }

    /// Returns the chunks of a page, up to the first one that is cut off or damaged.
    pub(super) fn all_in(page: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut cursor = Cursor(page);
        std::iter::from_fn(move || {
            let checksum = u32::from_le_bytes(cursor.array()?);
            let checked = cursor.0;
            let kind = StreamKind::from_code(cursor.byte()?)?;
            let mut word = || cursor.array().map(u32::from_le_bytes);
            let (stretch, part, len) = (word()?, word()?, word()?);
            let payload = cursor.take(len as usize)?;
            (crc32fast::hash(&checked[..checked.len() - cursor.0.len()]) == checksum)
                .then_some(Self { kind, stretch, part, payload })
        })
    }
}
