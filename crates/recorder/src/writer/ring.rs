//! The ring of raw records, shared by the recording threads, the drain thread and the file.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memgauge_trace::capture::{Header, MAX_RECORD_LEN, Position, stage};
use memmap2::{MmapOptions, MmapRaw};

const STAGE_END: usize = Header::STAGE_AT + stage::ENTRIES * stage::ENTRY_LEN;

/// The file from its first byte to the end of its ring, or memory of the same shape.
///
/// Bytes from `drained` to `committed` belong to the consumer, and all others to the producer.
struct Ring {
    map: MmapRaw,
    /// Where the ring starts in `map`.
    start: usize,
    /// A power of two, so that wrapped offsets stay in step with it.
    len: usize,
    drained: AtomicU32,
}

/// The only writer of a ring.
pub struct Producer {
    ring: Arc<Ring>,
    position: Position,
    /// Bytes that are known to be free, which spares us the consumer's cache line.
    room: usize,
    /// Null if the ring is not in a file.
    stage: *mut [u64; 4],
}

// SAFETY: the pointer is into the map, which `ring` keeps, and only this value writes through it.
unsafe impl Send for Producer {}

/// The only reader of a ring.
pub struct Consumer(Arc<Ring>);

/// A ring in `file`, which must already have its space on disk, or else in memory.
pub fn new(file: Option<&File>, start: usize, len: usize) -> io::Result<(Producer, Consumer)> {
    assert!(len.is_power_of_two() && len > MAX_RECORD_LEN && start >= STAGE_END);
    let mut options = MmapOptions::new();
    options.len(start + len);
    let map = match file {
        Some(file) => options.map_raw(file)?,
        None => options.map_anon()?.into(),
    };
    // Otherwise the first write to each page would stop an allocation for a fault.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::PopulateWrite);
    let ring = Arc::new(Ring { map, start, len, drained: AtomicU32::new(0) });
    let stage = file.map_or(std::ptr::null_mut(), |_| {
        ring.map.as_mut_ptr().wrapping_add(Header::STAGE_AT).cast()
    });
    let position = Position::default();
    Ok((Producer { ring: ring.clone(), position, room: 0, stage }, Consumer(ring)))
}

impl Ring {
    #[inline]
    fn committed(&self) -> &AtomicU64 {
        // SAFETY: the map is page-aligned and `new` checked that it covers this aligned word. In
        // this process the word is only ever accessed through this reference.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(Header::COMMITTED_AT).cast()) }
    }

    /// Where the byte at `offset` lies, and how many lie from there to the ring's end.
    #[inline]
    fn locate(&self, offset: u32) -> (*mut u8, usize) {
        let at = offset as usize & (self.len - 1);
        (self.map.as_mut_ptr().wrapping_add(self.start + at), self.len - at)
    }
}

impl Producer {
    #[inline]
    pub fn position(&self) -> Position {
        self.position
    }

    pub fn is_in_file(&self) -> bool {
        !self.stage.is_null()
    }

    /// Puts an event on the file's stage. The next [`Self::push`] makes all that are there stale.
    #[inline(always)]
    pub fn stage(&mut self, index: usize, entry: stage::Entry) {
        if index < stage::ENTRIES && self.is_in_file() {
            let entry = entry.checked(self.position).map(u64::to_le);
            // SAFETY: `new` checked that the map covers the stage, which is aligned. Nothing in this
            // process reads it.
            unsafe { self.stage.add(index).write(entry) };
        }
    }

    /// How many bytes wait for the consumer.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.position.offset.wrapping_sub(self.ring.drained.load(Acquire)) as usize
    }

    /// Writes and commits a record, unless there is no room for it.
    pub fn push(&mut self, record: &[u8]) -> bool {
        // A reader of the file allows for one record's worth of torn bytes behind the oldest.
        if self.room < record.len() {
            self.room = (self.ring.len - MAX_RECORD_LEN).saturating_sub(self.backlog());
        }
        let Some(room) = self.room.checked_sub(record.len()) else { return false };
        self.room = room;
        let (target, room) = self.ring.locate(self.position.offset);
        let (first, wrapped) = record.split_at(record.len().min(room));
        // SAFETY: both pieces lie inside the ring, and by the check above in bytes that the
        // consumer has released. It will not look at them before the store below.
        unsafe {
            target.copy_from_nonoverlapping(first.as_ptr(), first.len());
            if !wrapped.is_empty() {
                self.ring.locate(0).0.copy_from_nonoverlapping(wrapped.as_ptr(), wrapped.len());
            }
        }
        self.position = self.position.after(record);
        self.ring.committed().store(self.position.to_word().to_le(), Release);
        true
    }
}

impl Consumer {
    /// The offset of the oldest byte that is not released.
    pub fn offset(&self) -> u32 {
        self.0.drained.load(Acquire)
    }

    /// Replaces `out` with a copy of all the committed bytes from [`Self::offset`] on.
    pub fn copy_backlog(&self, out: &mut Vec<u8>) {
        let committed = Position::from_word(u64::from_le(self.0.committed().load(Acquire)));
        // The word lies in a file that others could write to, so it is not trusted as a bound.
        let len = (committed.offset.wrapping_sub(self.offset()) as usize).min(self.0.len);
        let (source, room) = self.0.locate(self.offset());
        out.clear();
        out.resize(len, 0);
        let (first, wrapped) = out.split_at_mut(len.min(room));
        // SAFETY: both pieces lie inside the ring. They are committed and not released, so the
        // producer leaves them alone.
        unsafe {
            source.copy_to_nonoverlapping(first.as_mut_ptr(), first.len());
            self.0.locate(0).0.copy_to_nonoverlapping(wrapped.as_mut_ptr(), wrapped.len());
        }
    }

    /// Gives back the oldest `len` bytes of the last copy.
    pub fn release(&mut self, len: usize) {
        self.0.drained.fetch_add(len as u32, Release);
    }
}
