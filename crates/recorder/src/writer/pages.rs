//! Writes chunks into the file's pages, and decides which pages to reuse once the cap is reached.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use memgauge_trace::capture::{Chunk, StreamKind};

use super::file::CaptureFile;

/// A page being filled.
#[derive(Clone, Copy)]
struct OpenPage {
    page: u64,
    used: usize,
    stretch: u32,
    next_part: u32,
}

pub struct Pages {
    page_len: usize,
    /// How many pages fit under the cap, and how many the file has.
    limit: u64,
    count: u64,
    /// The pages of evicted streams, in order. A stream's first page is reused first, and a reader
    /// ignores a stream that has lost its start.
    free: VecDeque<u64>,
    /// The pages of each stretch. Stretches share no pages, so each can be evicted alone. Digests
    /// do share pages.
    stretches: BTreeMap<u32, Vec<u64>>,
    digests: VecDeque<u64>,
    open_stretch: Option<OpenPage>,
    open_digest: Option<OpenPage>,
    priority_stretches: Vec<u32>,
    buffer: Vec<u8>,
}

impl Pages {
    pub fn new(page_len: usize, limit: u64) -> Self {
        Self {
            page_len,
            limit,
            count: 0,
            free: VecDeque::new(),
            stretches: BTreeMap::new(),
            digests: VecDeque::new(),
            open_stretch: None,
            open_digest: None,
            priority_stretches: Vec::new(),
            buffer: Vec::new(),
        }
    }

    /// Sets the stretches to evict last, the most important first.
    pub fn set_priority_stretches(&mut self, priority_stretches: Vec<u32>) {
        self.priority_stretches = priority_stretches;
    }

    /// Adds bytes to a stream. A stream is over once another of its kind has begun.
    pub fn append(
        &mut self,
        file: &mut CaptureFile,
        kind: StreamKind,
        stretch: u32,
        mut bytes: &[u8],
    ) -> io::Result<()> {
        let mut open = match (kind, *self.open(kind)) {
            (_, Some(open)) if open.stretch == stretch => open,
            (StreamKind::Digest, Some(open)) => OpenPage { stretch, next_part: 0, ..open },
            _ => OpenPage { page: 0, used: self.page_len, stretch, next_part: 0 },
        };
        while !bytes.is_empty() {
            if open.used + Chunk::OVERHEAD >= self.page_len {
                (open.page, open.used) = (self.claim(file, kind, stretch)?, 0);
            }
            let room = self.page_len - open.used - Chunk::OVERHEAD;
            let (payload, rest) = bytes.split_at(bytes.len().min(room));
            self.buffer.clear();
            Chunk { kind, stretch, part: open.next_part, payload }.encode(&mut self.buffer);
            file.write_in_pages(open.page * self.page_len as u64 + open.used as u64, &self.buffer)?;
            open.used += self.buffer.len();
            open.next_part += 1;
            bytes = rest;
        }
        *self.open(kind) = Some(open);
        Ok(())
    }

    fn open(&mut self, kind: StreamKind) -> &mut Option<OpenPage> {
        match kind {
            StreamKind::Stretch => &mut self.open_stretch,
            _ => &mut self.open_digest,
        }
    }

    fn claim(&mut self, file: &mut CaptureFile, kind: StreamKind, stretch: u32) -> io::Result<u64> {
        let page = if self.count < self.limit {
            self.count += 1;
            self.count - 1
        } else {
            if self.free.is_empty() {
                file.update_status(|status| status.capped = true)?;
                self.evict_pages(stretch);
            }
            self.free.pop_front().ok_or_else(|| io::Error::other("the size cap is too small"))?
        };
        match kind {
            StreamKind::Stretch => self.stretches.entry(stretch).or_default().push(page),
            _ => self.digests.push_back(page),
        }
        Ok(page)
    }

    /// Frees the least important pages. Digests may take up to half of the file. Of the stretches,
    /// ordinary ones go first, then the first and the latest, and then the priority stretches.
    fn evict_pages(&mut self, current: u32) {
        // Keep the first page of digests, which has the start of the run, and the page that is
        // being filled.
        if self.digests.len() as u64 > (self.limit / 2).max(2) {
            return self.free.extend(self.digests.remove(1));
        }
        let mut finished = self.stretches.range(..current).map(|(&stretch, _)| stretch);
        let latest = finished.next_back();
        let ordinary = finished.find(|it| *it != 0 && !self.priority_stretches.contains(it));
        let first_and_latest = [Some(0), latest]
            .into_iter()
            .flatten()
            .filter(|it| !self.priority_stretches.contains(it));
        let victim = (ordinary
            .into_iter()
            .chain(first_and_latest)
            .chain(self.priority_stretches.iter().rev().copied()))
        .find(|stretch| *stretch != current && self.stretches.contains_key(stretch));
        self.free.extend(victim.and_then(|it| self.stretches.remove(&it)).unwrap_or_default());
    }
}
