//! The objects of a snapshot, stored as they arrive.
//!
//! A dict that looks like an event becomes a row of columns at once, and a list of frames becomes
//! an interned stack. Everything else is rare enough to be kept as it is.

mod read;

use std::ops::Range;

use foldhash::HashMap;
use memgauge_trace::{
    Action, Event, Events, FrameId, FrameKind, FrameView, Interner, Lane, Lanes, MAX_STACK_DEPTH,
    StackId, Stacks,
};

use crate::Error;
use crate::value::{Kind, MAX_INDEX, Value};
use crate::words::{ACTIONS, HOT_KEYS, Key};

/// The longest string that is kept.
pub const MAX_STRING_LEN: usize = 64 << 20;

/// A frame keeps so many bytes of a name.
const MAX_NAME_LEN: usize = 8192;

/// The memory that any file may take, and that for each of its bytes on disk. Real ones take less
/// than their size, or some 20 times that if they are compressed.
const ALLOWANCE: (u64, u64) = (256 << 20, 100);

/// The values of a dict under the keys of events and frames.
pub type Fields = [Value; HOT_KEYS];

pub enum List {
    /// Consecutive rows of [`Heap::events`].
    Events(Range<usize>),
    Values(Vec<Value>),
}

pub struct Heap {
    pub stacks: Stacks,
    pub lanes: Lanes,
    pub events: Events,
    strings: Interner<Box<[u8]>>,
    wide_ints: Vec<u64>,
    pairs: Interner<(u64, u64)>,
    lists: Vec<List>,
    /// Keys and values in turn.
    dicts: Vec<Vec<Value>>,
    /// By the indices of its file and name, and its line.
    frame_indices: HashMap<(usize, usize, u32), usize>,
    frame_ids: Vec<FrameId>,
    frame_lists: Interner<Box<[u32]>>,
    stack_ids: Vec<StackId>,
    /// The stacks of lists too long to have arrived in one piece, by index and length.
    long_stacks: HashMap<(usize, usize), StackId>,
    scratch: Vec<u32>,
    /// The bytes inside strings, lists and dicts, and how many they may come to.
    contents: usize,
    allowed: usize,
}

impl Default for Heap {
    fn default() -> Self {
        let words = Key::TEXTS.iter().copied().chain(ACTIONS.iter().map(|action| action.0));
        Self {
            stacks: Stacks::default(),
            lanes: Lanes::default(),
            events: Events::default(),
            strings: words.map(|word| word.as_bytes().into()).collect(),
            wide_ints: Vec::new(),
            pairs: [(0, 0)].into_iter().collect(),
            lists: Vec::new(),
            dicts: Vec::new(),
            frame_indices: HashMap::default(),
            frame_ids: Vec::new(),
            frame_lists: Interner::default(),
            stack_ids: Vec::new(),
            long_stacks: HashMap::default(),
            scratch: Vec::new(),
            contents: 0,
            allowed: ALLOWANCE.0 as usize,
        }
    }
}

impl Heap {
    /// Fails once a table is so long that its indices could soon be confused, or once this and the
    /// reader's `own` bytes are too many for a file of which `stored` have been read.
    ///
    /// Readers call this at least once for each mebibyte of input.
    pub fn check_room(&mut self, stored: u64, own: usize) -> Result<(), Error> {
        let lens = [
            self.events.len(),
            self.strings.len(),
            self.wide_ints.len(),
            self.pairs.len(),
            self.lists.len(),
            self.dicts.len(),
            self.frame_ids.len(),
            self.stack_ids.len(),
        ];
        if lens.into_iter().any(|len| len > MAX_INDEX - 2 * MAX_STRING_LEN) {
            return Err(Error::Limit("more than 134 million events, or other objects of one kind"));
        }
        let tables = 40 * (lens.iter().sum::<usize>() + self.stacks.node_count()) + own;
        let allowance = stored.saturating_mul(ALLOWANCE.1).saturating_add(ALLOWANCE.0);
        let was_full = self.contents > self.allowed;
        self.allowed = usize::try_from(allowance).unwrap_or(usize::MAX).saturating_sub(tables);
        if was_full || self.contents >= self.allowed {
            return Err(Error::Limit(
                "it would take over 256 MiB and 100 times its size in memory",
            ));
        }
        Ok(())
    }

    #[inline]
    pub fn int(&mut self, number: u64) -> Value {
        Value::inline(number).unwrap_or_else(|| self.wide_int(number))
    }

    pub fn wide_int(&mut self, number: u64) -> Value {
        self.wide_ints.push(number);
        Value::new(Kind::WideInt, self.wide_ints.len() - 1)
    }

    #[inline]
    pub fn string(&mut self, bytes: &[u8]) -> Value {
        let known = self.strings.get_index_of(bytes);
        let index = known.unwrap_or_else(|| {
            self.contents += bytes.len();
            self.strings.insert_full(bytes.into()).0
        });
        Value::new(Kind::Str, index)
    }

    /// `list` with `items` added, or `None` if it is no list.
    #[inline]
    pub fn append(&mut self, list: Value, items: &[Value]) -> Option<Value> {
        if list.is(Kind::EmptyList) {
            if let [first, second] = *items
                && let (Some(first), Some(second)) = (first.as_inline(), second.as_inline())
            {
                let pair = (first, second);
                let index = if pair == (0, 0) { 0 } else { self.pairs.insert_full(pair).0 };
                return Some(Value::new(Kind::Pair, index));
            }
            if let Some(stack) = self.fold_stack(items) {
                return Some(stack);
            }
        }
        self.append_slowly(list, items)
    }

    /// `dict` with `entries` (keys and values in turn) added, or `None` if it is no dict.
    #[inline]
    pub fn set_items(&mut self, dict: Value, entries: &[Value]) -> Option<Value> {
        match dict.kind() {
            // A dict that gets one entry at a time is not complete yet.
            Kind::EmptyDict if entries.len() > 2 => {
                Some(self.fold_dict(&fields(entries)).unwrap_or_else(|| self.new_dict(entries)))
            }
            Kind::EmptyDict => Some(self.new_dict(entries)),
            Kind::Dict => {
                self.contents += size_of_val(entries);
                self.dicts[dict.index()].extend(entries);
                Some(dict)
            }
            Kind::Ignored => Some(dict),
            _ => None,
        }
    }

    fn new_dict(&mut self, entries: &[Value]) -> Value {
        self.contents += size_of_val(entries);
        self.dicts.push(entries.to_vec());
        Value::new(Kind::Dict, self.dicts.len() - 1)
    }

    fn append_slowly(&mut self, list: Value, items: &[Value]) -> Option<Value> {
        let index = match list.kind() {
            Kind::Ignored => return Some(list),
            _ if items.is_empty() => return Some(list),
            Kind::List => list.index(),
            // A few bytes can have a long list copied, so this cannot wait for the next check.
            _ if self.contents > self.allowed => return None,
            _ => {
                let contents = match items.iter().find(|item| item.is(Kind::Event)) {
                    Some(first) if list.is(Kind::EmptyList) => {
                        List::Events(first.index()..first.index())
                    }
                    _ => List::Values(self.items(list)?.into_owned()),
                };
                if let List::Values(values) = &contents {
                    self.contents += size_of_val(&values[..]);
                }
                self.lists.push(contents);
                self.lists.len() - 1
            }
        };
        let mut items = items;
        if let List::Events(rows) = &mut self.lists[index] {
            while let [item, rest @ ..] = items {
                match item.kind() {
                    Kind::Event if item.index() == rows.end => rows.end += 1,
                    Kind::UnknownEvent => {}
                    _ => break,
                }
                items = rest;
            }
            if !items.is_empty() {
                self.contents += rows.len() * size_of::<Value>();
                self.lists[index] = List::Values(event_values(rows.clone()));
            }
        }
        if let List::Values(values) = &mut self.lists[index] {
            self.contents += size_of_val(items);
            values.extend(items);
        }
        Some(Value::new(Kind::List, index))
    }

    /// The stack of `items`, if they are all frames.
    pub fn fold_stack(&mut self, items: &[Value]) -> Option<Value> {
        if items.is_empty() || !items.iter().fold(true, |all, item| all & item.is(Kind::Frame)) {
            return None;
        }
        let items = &items[..items.len().min(MAX_STACK_DEPTH)];
        self.scratch.clear();
        self.scratch.extend(items.iter().map(|frame| frame.index() as u32));
        let index = self.frame_lists.get_index_of(&self.scratch[..]).unwrap_or_else(|| {
            let frames = items.iter().map(|frame| self.frame_ids[frame.index()]);
            self.stack_ids.push(self.stacks.stack_of(frames));
            self.contents += size_of_val(&self.scratch[..]);
            self.frame_lists.insert_full(self.scratch[..].into()).0
        });
        Some(Value::new(Kind::Stack, index))
    }

    /// The event or the frame that a dict with these fields is, if it is either.
    #[inline]
    pub fn fold_dict(&mut self, fields: &Fields) -> Option<Value> {
        if !fields[Key::Action as usize].is(Kind::Str) {
            return self.fold_frame(fields);
        }
        Some(match self.fold_event(fields).ok()? {
            Some(event) => {
                self.events.push(event);
                Value::new(Kind::Event, self.events.len() - 1)
            }
            None => Value::new(Kind::UnknownEvent, 0),
        })
    }

    /// The event, `None` for an unknown action, or the key whose value is missing or wrong.
    #[inline]
    fn fold_event(&mut self, fields: &Fields) -> Result<Option<Event>, Key> {
        let field = |key: Key| fields[key as usize];
        if !field(Key::Action).is(Kind::Str) {
            return Err(Key::Action);
        }
        let word = field(Key::Action).index().wrapping_sub(Key::TEXTS.len());
        let Some(&(_, action)) = ACTIONS.get(word) else { return Ok(None) };
        let required = |key| self.as_int(field(key)).ok_or(key);
        let optional = |key| self.as_int(field(key)).unwrap_or(0);
        let size = || self.as_size(field(Key::Size)).ok_or(Key::Size);
        let (address, size) = match action {
            Action::Snapshot | Action::Annotate => (optional(Key::Addr), optional(Key::Size)),
            Action::Oom => (optional(Key::DeviceFree), size()?),
            _ => (required(Key::Addr)?, size()?),
        };
        let time_us = optional(Key::TimeUs);
        let lane = Lane { stream: optional(Key::Stream), pool: self.as_pool(field(Key::PoolId)) };
        let stack = self.as_stack(field(Key::Frames)).ok_or(Key::Frames)?;
        Ok(Some(Event { action, address, size, stack, lane: self.lanes.intern(lane), time_us }))
    }

    fn fold_frame(&mut self, fields: &Fields) -> Option<Value> {
        let [file, name, line] =
            [Key::Filename, Key::Name, Key::Line].map(|it| fields[it as usize]);
        if !(file.is(Kind::Str) && name.is(Kind::Str)) {
            return None;
        }
        // PyTorch writes -1 or 2^64-1 where it does not know the line.
        let line = line.as_inline().and_then(|line| line.try_into().ok()).unwrap_or(0);
        let next = self.frame_ids.len();
        let index = *self.frame_indices.entry((file.index(), name.index(), line)).or_insert(next);
        if index == next {
            let [file, name] = [file, name]
                .map(|it| &self.strings[it.index()])
                .map(|it| String::from_utf8_lossy(&it[..it.len().min(MAX_NAME_LEN)]));
            let view =
                FrameView { kind: frame_kind(&file), ..FrameView::python(&file, &name, line) };
            self.frame_ids.push(self.stacks.intern(view));
        }
        Some(Value::new(Kind::Frame, index))
    }
}

#[inline]
fn fields(entries: &[Value]) -> Fields {
    let mut fields = [Value::NONE; HOT_KEYS];
    for entry in entries.chunks_exact(2) {
        if entry[0].is(Kind::Str)
            && let Some(field) = fields.get_mut(entry[0].index())
        {
            *field = entry[1];
        }
    }
    fields
}

fn event_values(rows: Range<usize>) -> Vec<Value> {
    rows.map(|row| Value::new(Kind::Event, row)).collect()
}

/// A snapshot mixes C++ and Python frames, and only the file's name tells them apart.
fn frame_kind(file: &str) -> FrameKind {
    const NATIVE: &[&str] = &[
        "c", "cc", "cpp", "cxx", "cu", "cuh", "h", "hh", "hpp", "hip", "inc", "o", "S", "so",
        "tcc", "dll", "pyd", "rs",
    ];
    if file == FrameView::AUTOGRAD_FILE {
        return FrameKind::AutogradNode;
    }
    let name = file.rsplit(['/', '\\']).next().unwrap_or(file);
    let extension = name.rsplit_once('.').map_or("", |parts| parts.1);
    let native = matches!(name, "" | "??" | "<invalid>" | "<artificial>")
        || NATIVE.contains(&extension)
        || name.contains(".so.")
        || (extension.is_empty() && file.contains("/include/"));
    if native { FrameKind::Native } else { FrameKind::Python }
}
