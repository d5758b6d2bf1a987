//! Reads the first entries of an event by comparing its bytes with those of an earlier event.
//!
//! Up to their stacks, PyTorch's events differ only in their action and their numbers. A *layout* is
//! the bytes of one event, with a hole for each of those.

use super::op;
use crate::heap::Fields;
use crate::keys::Key;
use crate::value::{Handle, Kind, Value};

/// A layout is compared in chunks of this many bytes, which the compiler turns into vector code.
const CHUNK_LEN: usize = 32;
const MAX_LEN: usize = 4 * CHUNK_LEN;

/// A file has one layout for each width of its sizes.
const MAX_LAYOUTS: usize = 8;

/// Learning is slower than reading, so a file whose events all differ must not learn from each.
const MISSES_PER_LESSON: usize = 16;

#[derive(Default)]
pub struct Layouts {
    known: Vec<Layout>,
    misses: usize,
}

struct Layout {
    bytes: [u8; MAX_LEN],
    /// The bits of `bytes` that must match.
    mask: [u8; MAX_LEN],
    len: usize,
    /// The values that are the same in each event.
    fields: Fields,
    numbers: Vec<(usize, Hole)>,
    /// The memo slot of the action's name.
    action: Option<Hole>,
    /// What these bytes add to the memo.
    memoized: Vec<Handle>,
}

/// A little-endian number within a layout.
#[derive(Clone, Copy)]
struct Hole {
    at: usize,
    bits: u64,
}

impl Hole {
    #[inline(always)]
    fn read(self, bytes: &[u8]) -> Option<u64> {
        Some(u64::from_le_bytes(*bytes.get(self.at..)?.first_chunk()?) & self.bits)
    }
}

impl Layouts {
    /// `bytes` begin just after an EMPTY_DICT opcode. If a layout matches them, this sets `fields`, adds
    /// to the memo, and returns the number of bytes that were read.
    #[inline(always)]
    pub fn read(&self, bytes: &[u8], memo: &mut Vec<Handle>, fields: &mut Fields) -> Option<usize> {
        let start = bytes.first_chunk()?;
        let layout = self.known.iter().find(|layout| layout.matches(start))?;
        let action = match layout.action {
            Some(hole) => memo.get(hole.read(start)? as usize)?.value()?,
            None => layout.fields[Key::Action as usize],
        };
        *fields = layout.fields;
        fields[Key::Action as usize] = action;
        for &(field, hole) in &layout.numbers {
            fields[field] = Value::inline(hole.read(start)?)?;
        }
        memo.extend_from_slice(&layout.memoized);
        Some(layout.len)
    }

    /// Takes note of an event that no layout matched. It has been read, and is at `slot` in the memo.
    #[cold]
    pub fn learn(&mut self, bytes: &[u8], memo: &[Handle], slot: usize) {
        self.misses += 1;
        if self.misses.is_multiple_of(MISSES_PER_LESSON)
            && let Some(layout) = bytes.first_chunk().and_then(|it| Layout::of(it, memo, slot))
        {
            self.known.truncate(MAX_LAYOUTS - 1);
            self.known.push(layout);
        }
    }
}

impl Layout {
    #[inline(always)]
    fn matches(&self, bytes: &[u8; MAX_LEN]) -> bool {
        let [own, mask, other] =
            [&self.bytes, &self.mask, bytes].map(|it| it.as_chunks::<CHUNK_LEN>().0);
        (0..own.len()).all(|chunk| {
            let differing = |at: usize| (own[chunk][at] ^ other[chunk][at]) & mask[chunk][at];
            (0..CHUNK_LEN).fold(0, |bits, at| bits | differing(at)) == 0
        })
    }

    fn of(bytes: &[u8; MAX_LEN], memo: &[Handle], slot: usize) -> Option<Self> {
        // Older protocols write the number of each memo slot, so their events are never alike.
        bytes.strip_prefix(&[op::MEMOIZE, op::MARK])?;
        let mut layout = Self {
            bytes: *bytes,
            mask: [0; _],
            len: 2,
            fields: [Value::NONE; _],
            numbers: Vec::new(),
            action: None,
            memoized: vec![*memo.get(slot)?],
        };
        layout.mask[..layout.len].fill(u8::MAX);
        while layout.add_entry(memo, slot).is_some() {}
        Some(layout)
    }

    /// Adds the next key and its value, unless a layout cannot describe them.
    fn add_entry(&mut self, memo: &[Handle], slot: usize) -> Option<()> {
        let bytes = self.bytes;
        let lookup = |at: usize| {
            let len = match *bytes.get(at)? {
                op::BINGET => 1,
                op::LONG_BINGET => 4,
                _ => return None,
            };
            let hole = Hole { at: at + 1, bits: !(u64::MAX << (8 * len)) };
            let value = memo.get(hole.read(&bytes)? as usize)?.value()?;
            // A string never changes, but a container in the memo can.
            value.is(Kind::Str).then_some((value, hole, at + 1 + len))
        };
        let (key, _, at) = lookup(self.len)?;
        let field = Some(key.index()).filter(|&field| field < self.fields.len());
        if field.is_some_and(|field| self.fields[field] != Value::NONE) {
            return None;
        }
        // The sign's bit stays outside the hole, so a negative number never matches.
        let number = |skip: usize, len: usize, is_signed: bool| {
            let bits = !(u64::MAX << (8 * len - usize::from(is_signed)));
            (Value::small(0), Some(Hole { at: at + skip, bits }), at + skip + len, None)
        };
        let constant = |end: usize| {
            let handle = *memo.get(slot + self.memoized.len())?;
            (*bytes.get(end)? == op::MEMOIZE).then_some((
                handle.value()?,
                None,
                end + 1,
                Some(handle),
            ))
        };
        let is_action = field == Some(Key::Action as usize);
        let (value, hole, end, memoized) = match *bytes.get(at..)? {
            [op::BININT1, _, op::BININT1, _, op::TUPLE2, ..] => constant(at + 5)?,
            [op::SHORT_BINUNICODE, len, ..] => constant(at + 2 + usize::from(len))?,
            [op::BININT1, ..] if !is_action => number(1, 1, false),
            [op::BININT2, ..] if !is_action => number(1, 2, false),
            [op::BININT, ..] if !is_action => number(1, 4, true),
            [op::LONG1, len @ 1..8, ..] if !is_action => number(2, len.into(), true),
            _ => lookup(at)
                .map(|(value, hole, end)| (value, is_action.then_some(hole), end, None))?,
        };
        // A hole is read as eight bytes.
        self.mask.get_mut(self.len..end + 8)?[..end - self.len].fill(u8::MAX);
        if let Some(hole) = hole {
            let mask = self.mask[hole.at..].iter_mut().zip(hole.bits.to_le_bytes());
            mask.for_each(|(mask, bits)| *mask &= !bits);
        }
        match (field, hole) {
            (_, Some(hole)) if is_action => self.action = Some(hole),
            (Some(field), Some(hole)) => self.numbers.push((field, hole)),
            _ => {}
        }
        field.into_iter().for_each(|field| self.fields[field] = value);
        self.memoized.extend(memoized);
        self.len = end;
        Some(())
    }
}
