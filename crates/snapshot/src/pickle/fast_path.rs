//! A fast path that reads a whole event at once. It is several times as fast as running one opcode
//! at a time.
//!
//! It handles only a dict whose keys are memo lookups and whose values are simple. On anything else
//! it restores the memo and gives up, and the machine reads the dict instead.

use foldhash::HashMap;

use super::layouts::Layouts;
use super::op;
use crate::heap::{Fields, Heap};
use crate::value::{Handle, Kind, Value};

/// How far to look ahead for the end of a stack that may be known.
const MAX_GUESSED_STACK_LEN: usize = 2048;

#[derive(Default)]
pub struct FastPath {
    layouts: Layouts,
    /// Stacks seen before. The key is the bytes of the memo lookups that list the stack's frames.
    stacks: HashMap<Box<[u8]>, Value>,
    /// The latest short string and its value. PyTorch writes a new "N/A" string for each event.
    string: Option<(u64, Value)>,
}

struct Reader<'a, 'b> {
    fast_path: &'a mut FastPath,
    heap: &'a mut Heap,
    memo: &'a mut Vec<Handle>,
    rest: &'b [u8],
}

impl FastPath {
    /// Reads the dict whose EMPTY_DICT opcode came just before `rest`. Returns the dict and the
    /// bytes after it.
    #[inline]
    pub fn dict<'b>(
        &mut self,
        heap: &mut Heap,
        memo: &mut Vec<Handle>,
        rest: &'b [u8],
    ) -> Option<(Value, &'b [u8])> {
        let slot = memo.len();
        let mut reader = Reader { fast_path: self, heap, memo, rest };
        let result = reader.dict().map(|dict| (dict, reader.rest));
        match result.and_then(|(dict, _)| dict.handle()) {
            Some(handle) => memo[slot] = handle,
            None => memo.truncate(slot),
        }
        result
    }

    /// Must be called when a memo slot is overwritten, because stacks and layouts refer to slots.
    pub fn clear_cache(&mut self) {
        (self.stacks, self.layouts) = Default::default();
    }
}

impl<'b> Reader<'_, 'b> {
    #[inline(always)]
    fn dict(&mut self) -> Option<Value> {
        let (start, slot) = (self.rest, self.memo.len());
        let mut fields: Fields = [Value::NONE; _];
        let known_len = self.fast_path.layouts.read(start, self.memo, &mut fields);
        if let Some(len) = known_len {
            self.rest = &start[len..];
        } else {
            self.memoize(Value::EMPTY_DICT)?;
            self.rest = self.rest.strip_prefix(&[op::MARK])?;
        }
        loop {
            let Some(key) = self.get() else {
                self.rest = self.rest.strip_prefix(&[op::SETITEMS])?;
                let dict = self.heap.fold_dict(&fields)?;
                if known_len.is_none() && dict.is(Kind::Event) {
                    self.fast_path.layouts.learn(start, self.memo, slot);
                }
                return Some(dict);
            };
            let value = self.get().or_else(|| self.literal())?;
            if key.is(Kind::Str)
                && let Some(field) = fields.get_mut(key.index())
            {
                *field = value;
            }
        }
    }

    #[inline(always)]
    fn get(&mut self) -> Option<Value> {
        let (slot, rest) = match *self.rest {
            [op::LONG_BINGET, a, b, c, d, ref rest @ ..] => {
                (u32::from_le_bytes([a, b, c, d]), rest)
            }
            [op::BINGET, slot, ref rest @ ..] => (slot.into(), rest),
            _ => return None,
        };
        let value = self.memo.get(slot as usize)?.value()?;
        self.rest = rest;
        Some(value)
    }

    #[inline(always)]
    fn literal(&mut self) -> Option<Value> {
        let start = self.rest.first_chunk::<10>()?;
        let [opcode, len, word @ ..] = *start;
        let low = |bytes: u8| u64::from_le_bytes(word) & !(u64::MAX << (8 * bytes));
        let (value, used) = match *start {
            [op::BININT1, a, op::BININT1, b, op::TUPLE2, ..] => {
                self.rest = &self.rest[5..];
                let pair = [a, b].map(|it| Value::small(it.into()));
                let pair = self.heap.append(Value::EMPTY_LIST, &pair)?;
                return self.memoize(pair);
            }
            [op::BININT1, a, ..] => (Value::small(a.into()), 2),
            [op::BININT2, a, b, ..] => (Value::small(u16::from_le_bytes([a, b]).into()), 3),
            [op::BININT, a, b, c, d @ ..0x80, ..] => {
                (Value::small(u32::from_le_bytes([a, b, c, d])), 5)
            }
            [op::LONG1, 1..8, ..] if word[usize::from(len) - 1] < 0x80 => {
                (Value::inline(low(len))?, 2 + usize::from(len))
            }
            [op::SHORT_BINUNICODE, ..8, ..] => {
                let key = low(len) << 8 | u64::from(len);
                let value = match self.fast_path.string {
                    Some((known, value)) if known == key => value,
                    _ => self.heap.string(&word[..usize::from(len)]),
                };
                self.fast_path.string = Some((key, value));
                self.rest = &self.rest[2 + usize::from(len)..];
                return self.memoize(value);
            }
            [op::BINUNICODE, _, 0, 0, 0, ..] | [op::SHORT_BINUNICODE, ..] => {
                self.rest = &self.rest[if opcode == op::BINUNICODE { 5 } else { 2 }..];
                let value = self.heap.string(self.rest.split_off(..usize::from(len))?);
                return self.memoize(value);
            }
            [op::EMPTY_LIST, ..] => {
                self.rest = &self.rest[1..];
                return self.stack();
            }
            _ => return None,
        };
        self.rest = &self.rest[used..];
        Some(value)
    }

    /// Reads a list that is empty, or that holds only frames that are already in the memo.
    #[inline(always)]
    fn stack(&mut self) -> Option<Value> {
        let slot = self.memo.len();
        self.memoize(Value::EMPTY_LIST)?;
        let Some(body) = self.rest.strip_prefix(&[op::MARK]) else {
            return Some(Value::EMPTY_LIST);
        };
        // This byte may also be part of a slot's number, but then the bytes before it are no known stack.
        let guess = memchr::memchr(op::APPENDS, &body[..body.len().min(MAX_GUESSED_STACK_LEN)]);
        let known = guess.and_then(|len| Some((*self.fast_path.stacks.get(&body[..len])?, len)));
        let (stack, len) = known.or_else(|| self.scan_stack(body))?;
        self.rest = &body[len + 1..];
        self.memo[slot] = stack.handle()?;
        Some(stack)
    }

    /// Returns the stack whose memo lookups begin `body`, and the length of those lookups.
    fn scan_stack(&mut self, body: &'b [u8]) -> Option<(Value, usize)> {
        let mut len = 0;
        loop {
            match *body.get(len)? {
                op::LONG_BINGET => len += 5,
                op::BINGET => len += 2,
                op::APPENDS => break,
                _ => return None,
            }
        }
        if let Some(&stack) = self.fast_path.stacks.get(&body[..len]) {
            return Some((stack, len));
        }
        self.rest = &body[..len];
        let frames: Vec<_> = std::iter::from_fn(|| self.get()).collect();
        let stack = self.heap.fold_stack(&frames).filter(|_| self.rest.is_empty())?;
        self.fast_path.stacks.insert(body[..len].into(), stack);
        Some((stack, len))
    }

    /// Expects the opcode that puts `value` in the next slot of the memo.
    #[inline(always)]
    fn memoize(&mut self, value: Value) -> Option<Value> {
        self.rest = match *self.rest {
            [op::MEMOIZE, ref rest @ ..] => rest,
            [op::LONG_BINPUT, a, b, c, d, ref rest @ ..]
                if u32::from_le_bytes([a, b, c, d]) as usize == self.memo.len() =>
            {
                rest
            }
            _ => return None,
        };
        self.memo.push(value.handle()?);
        Some(value)
    }
}
