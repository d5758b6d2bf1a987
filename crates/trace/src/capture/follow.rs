//! Reads a capture while its recorder writes it, at a cost that depends only on what is new.
//!
//! It takes the chunks in the file's pages, which the recorder fills many times a second. The few
//! records that are only in the ring are left for [`read`](super::read), once the process has ended.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::assemble::{Assembler, OpenStretch};
use super::header::read_up_to;
use super::read::{Streams, decompress};
use super::{Chunk, Error, Header, MAX_STRETCH_LEN, RecorderState, StreamKind};
use crate::{CaptureInfo, Ending, Metadata, Origin, Trace, fact};

/// [`Keep::Figures`] keeps at least this many steps.
const RECENT_STEPS: usize = 256;

/// How much of the history a follower holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// All that the file has.
    All,
    /// Every step's figures, and the events of the latest two or three stretches.
    Recent,
    /// The totals and the latest steps, but no events. Hundreds of these take little memory.
    Figures,
}

/// What a page starts with: the number of a stretch, the kind of stream and the number of a part.
type Head = (u32, StreamKind, u32);

/// The stretch that is being read.
struct Stream {
    stretch: u32,
    next_part: u32,
    /// The page of the next chunk, and the chunk's offset in it.
    page: usize,
    used: usize,
    /// It writes to a buffer of records that have not been added to the trace yet.
    decompressor: zstd::stream::write::Decoder<'static, Limited>,
    records: OpenStretch,
}

/// A buffer that takes no more bytes in all than a stretch can have.
#[derive(Default)]
struct Limited {
    bytes: Vec<u8>,
    total: usize,
}

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.total += bytes.len();
        if self.total > MAX_STRETCH_LEN {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A capture that is still being written.
pub struct Follower {
    path: PathBuf,
    keep: Keep,
    metadata: Option<Metadata>,
    heads: Vec<Option<Head>>,
    first_stretch: u32,
    stream: Option<Stream>,
    assembler: Assembler,
}

/// The pages of an open file.
struct Pages {
    file: File,
    start: u64,
    len: usize,
}

impl Pages {
    /// At most `most` bytes of a page, from `offset` on.
    fn read(&mut self, page: usize, offset: usize, most: usize) -> io::Result<Vec<u8>> {
        self.file.seek(SeekFrom::Start(self.start + (page * self.len + offset) as u64))?;
        read_up_to(&mut self.file, most.min(self.len.saturating_sub(offset)) as u32)
    }

    fn count(&self) -> io::Result<usize> {
        let len = self.file.metadata()?.len().saturating_sub(self.start);
        Ok(len.div_ceil(self.len.max(1) as u64) as usize)
    }
}

impl Follower {
    /// It reads nothing until [`Self::advance`] is called.
    pub fn new(path: &Path, keep: Keep) -> Self {
        let (heads, assembler) = Default::default();
        Self {
            path: path.into(),
            keep,
            metadata: None,
            heads,
            first_stretch: 0,
            stream: None,
            assembler,
        }
    }

    /// The capture as far as it has been read. Naming the lines of compiled code takes a copy.
    pub fn trace(&self) -> Cow<'_, Trace> {
        let mut trace = Cow::Borrowed(&self.assembler.trace);
        let is_compiled =
            trace.facts.keys().any(|(_, key)| key.starts_with(fact::GENERATED_PREFIX));
        if is_compiled && self.keep != Keep::Figures {
            crate::generated_code::attribute(trace.to_mut());
        }
        trace
    }

    /// Reads what is new. It returns false, and reads nothing, unless a recorder has the file open.
    pub fn advance(&mut self) -> Result<bool, Error> {
        let mut file = File::open(&self.path)?;
        let Some((header, header_len)) = Header::read(&mut file)? else { return Ok(false) };
        if !header.is_open() || !RecorderState::is_alive(&file, &header) {
            return Ok(false);
        }
        let latest = self.stream.as_ref().map_or(0, |stream| stream.stretch);
        let holds_too_much =
            self.keep == Keep::Recent && latest >= self.first_stretch.saturating_add(3);
        if holds_too_much || self.metadata.as_ref() != Some(&header.metadata) {
            *self = Self {
                metadata: Some(header.metadata.clone()),
                ..Self::new(&self.path, self.keep)
            };
        }
        let start = header_len + u64::from(header.ring_len);
        let mut pages = Pages { file, start, len: header.page_len as usize };
        self.read_new(&mut pages, &header)?;

        let trace = &mut self.assembler.trace;
        let Header { metadata, exits, status, .. } = header;
        let capped = status.capped || self.first_stretch > 0;
        let info = CaptureInfo { metadata, ending: Ending::Running, exits, capped, damaged: false };
        (trace.origin, trace.rank) = (Origin::Capture(info.into()), status.rank);
        Ok(true)
    }

    fn read_new(&mut self, pages: &mut Pages, header: &Header) -> io::Result<()> {
        if self.stream.is_none() {
            self.scan_heads(pages, true)?;
            self.start(pages)?;
        }
        // Once the file has reached its cap, a new chunk may be in any page.
        let mut is_scanned = false;
        while let Some(stretch) = self.stream.as_ref().map(|stream| stream.stretch) {
            self.read_chunks(pages)?;
            let is_up_to_date =
                self.stream.as_ref().is_some_and(|it| it.records.has_reached(header.committed));
            if is_up_to_date {
                break;
            }
            if !std::mem::replace(&mut is_scanned, true) {
                self.scan_heads(pages, header.status.capped)?;
                continue;
            }
            // The pages were scanned before this stretch was last read, so nothing of it is left.
            let next = self.stretches().find(|&(later, _)| later > stretch);
            let Some((later, page)) = next else { break };
            self.begin(later, page)?;
        }
        Ok(())
    }

    fn scan_heads(&mut self, pages: &mut Pages, all: bool) -> io::Result<()> {
        // A page at the end may have been found before its first chunk was whole.
        let known = self.heads.iter().rposition(Option::is_some).filter(|_| !all);
        self.heads.truncate(known.map_or(0, |page| page + 1));
        for page in self.heads.len()..pages.count()? {
            self.heads.push(Chunk::head(&pages.read(page, 0, Chunk::OVERHEAD)?));
        }
        Ok(())
    }

    /// The number and the first page of each stretch that still has its start, in order.
    fn stretches(&self) -> impl DoubleEndedIterator<Item = (u32, usize)> + use<> {
        let firsts = self.heads.iter().enumerate().filter_map(|(page, head)| match *head {
            Some((stretch, StreamKind::Stretch, 0)) => Some((stretch, page)),
            _ => None,
        });
        firsts.collect::<BTreeMap<_, _>>().into_iter()
    }

    /// Reads the finished stretches that are wanted and the digests of the others, and opens the latest.
    fn start(&mut self, pages: &mut Pages) -> io::Result<()> {
        let Some((latest, page)) = self.stretches().next_back() else { return Ok(()) };
        self.first_stretch = match self.keep {
            Keep::All => 0,
            Keep::Recent => latest.saturating_sub(1),
            Keep::Figures => latest,
        };
        let mut streams = Streams::new();
        for (page, &head) in self.heads.iter().enumerate() {
            let is_wanted = head.is_some_and(|(stretch, kind, _)| {
                kind == StreamKind::Digest || (self.first_stretch..latest).contains(&stretch)
            });
            let bytes = if is_wanted { pages.read(page, 0, usize::MAX)? } else { Vec::new() };
            for chunk in Chunk::all_in(&bytes).filter(|chunk| chunk.stretch < latest) {
                let parts = streams.entry((chunk.stretch, chunk.kind)).or_default();
                parts.insert(chunk.part, chunk.payload.to_vec());
            }
        }
        for parts in streams.values() {
            self.assembler.add(&decompress(parts, MAX_STRETCH_LEN as u64), []);
        }
        self.begin(latest, page)
    }

    fn begin(&mut self, stretch: u32, page: usize) -> io::Result<()> {
        let decompressor = zstd::stream::write::Decoder::new(Limited::default())?;
        let records = OpenStretch::default();
        self.stream = Some(Stream { stretch, next_part: 0, page, used: 0, decompressor, records });
        Ok(())
    }

    /// Reads the open stretch for as long as its next chunk is in a page that is known.
    fn read_chunks(&mut self, pages: &mut Pages) -> io::Result<()> {
        let Self { stream: Some(stream), assembler, heads, keep, .. } = self else { return Ok(()) };
        loop {
            for chunk in Chunk::all_in(&pages.read(stream.page, stream.used, usize::MAX)?) {
                // A page that has been reused may still end with chunks of its earlier stream.
                if (chunk.stretch, chunk.kind, chunk.part) != stream.next_head() {
                    break;
                }
                stream.decompressor.write_all(chunk.payload)?;
                stream.next_part += 1;
                stream.used += Chunk::OVERHEAD + chunk.payload.len();
            }
            stream.decompressor.flush()?;
            assembler
                .add_whole_records(&mut stream.records, &mut stream.decompressor.get_mut().bytes);
            if *keep == Keep::Figures {
                assembler.trace.keep_only_figures(RECENT_STEPS);
            }
            let next = heads.iter().position(|&head| head == Some(stream.next_head()));
            match next.filter(|&page| page != stream.page) {
                Some(page) => (stream.page, stream.used) = (page, 0),
                None => return Ok(()),
            }
        }
    }
}

impl Stream {
    fn next_head(&self) -> Head {
        (self.stretch, StreamKind::Stretch, self.next_part)
    }
}
