//! The objects of a snapshot, stored as they arrive.
//!
//! A dict that looks like an event is stored at once as a row of the event table, and a list of
//! frames as an interned stack. This is called *folding*. All other objects are rare enough to be
//! stored as they are.

mod event_table;
mod read;

use std::ops::Range;

use event_table::EventTable;
use foldhash::HashMap;
use memgauge_trace::{
    Action, Event, FrameId, FrameKind, FrameView, Interner, Lane, Lanes, MAX_STACK_DEPTH, StackId,
    Stacks,
};

use crate::Error;
use crate::keys::{ACTIONS, HOT_KEYS, Key};
use crate::value::{Kind, MAX_INDEX, Value};

/// The length of the longest string that the readers accept, in bytes.
pub const MAX_STRING_LEN: usize = 64 << 20;

/// A frame's file name and function name are cut to this many bytes.
const MAX_NAME_LEN: usize = 8192;

/// The memory that reading any file may use.
const BASE_MEMORY_LIMIT: u64 = 256 << 20;
/// The extra memory allowed for each byte on disk. Real files need less than their own size, or
/// about 20 times their size if they are compressed.
const MEMORY_PER_DISK_BYTE: u64 = 100;

/// The values that a dict has for the keys of events and frames, indexed by [`Key`].
pub type Fields = [Value; HOT_KEYS];

pub enum List {
    /// Consecutive rows of [`Heap::events`].
    Events(Range<usize>),
    Values(Vec<Value>),
}

pub struct Heap {
    pub stacks: Stacks,
    pub lanes: Lanes,
    pub events: EventTable,
    strings: Interner<Box<[u8]>>,
    wide_ints: Vec<u64>,
    pairs: Interner<(u64, u64)>,
    lists: Vec<List>,
    /// Each dict is a list of alternating keys and values.
    dicts: Vec<Vec<Value>>,
    /// Maps (file's string index, function's string index, line) to an index into `frame_ids`.
    frame_indices: HashMap<(usize, usize, u32), usize>,
    frame_ids: Vec<FrameId>,
    frame_lists: Interner<Box<[u32]>>,
    stack_ids: Vec<StackId>,
    /// The stacks of frame lists that were too long to arrive in one batch. The key is the list's
    /// index and length.
    long_stacks: HashMap<(usize, usize), StackId>,
    scratch: Vec<u32>,
    /// The total bytes inside strings, lists and dicts.
    content_bytes: usize,
    /// The limit on `content_bytes`, as of the last [`Self::check_limits`].
    max_content_bytes: usize,
}

impl Default for Heap {
    fn default() -> Self {
        let known = Key::TEXTS.iter().copied().chain(ACTIONS.iter().map(|&(name, _)| name));
        Self {
            stacks: Stacks::default(),
            lanes: Lanes::default(),
            events: EventTable::default(),
            strings: known.map(|text| text.as_bytes().into()).collect(),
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
            content_bytes: 0,
            max_content_bytes: BASE_MEMORY_LIMIT as usize,
        }
    }
}

impl Heap {
    /// Fails if a table is so long that its indices could soon overflow, or if the heap plus the
    /// parser's own `parser_bytes` use more memory than is allowed for `disk_bytes` of input.
    ///
    /// Readers call this at least once for each mebibyte of input.
    pub fn check_limits(&mut self, disk_bytes: u64, parser_bytes: usize) -> Result<(), Error> {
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
            return Err(Error::Limit(
                "it has more than 134 million events, or other objects of one type",
            ));
        }
        let tables = 40 * (lens.iter().sum::<usize>() + self.stacks.node_count()) + parser_bytes;
        let allowance =
            disk_bytes.saturating_mul(MEMORY_PER_DISK_BYTE).saturating_add(BASE_MEMORY_LIMIT);
        let was_full = self.content_bytes > self.max_content_bytes;
        self.max_content_bytes =
            usize::try_from(allowance).unwrap_or(usize::MAX).saturating_sub(tables);
        if was_full || self.content_bytes >= self.max_content_bytes {
            return Err(Error::Limit(
                "it needs more memory than 256 MiB plus 100 times its size on disk",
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
            self.content_bytes += bytes.len();
            self.strings.insert_full(bytes.into()).0
        });
        Value::new(Kind::Str, index)
    }

    /// Returns `list` with `items` appended, or `None` if `list` is not a list.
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

    /// Returns `dict` with `entries` (alternating keys and values) added, or `None` if `dict` is
    /// not a dict.
    #[inline]
    pub fn set_items(&mut self, dict: Value, entries: &[Value]) -> Option<Value> {
        match dict.kind() {
            // A dict that gets one entry at a time is not complete yet, so it is not folded.
            Kind::EmptyDict if entries.len() > 2 => {
                Some(self.fold_dict(&fields(entries)).unwrap_or_else(|| self.new_dict(entries)))
            }
            Kind::EmptyDict => Some(self.new_dict(entries)),
            Kind::Dict => {
                self.content_bytes += size_of_val(entries);
                self.dicts[dict.index()].extend(entries);
                Some(dict)
            }
            Kind::Ignored => Some(dict),
            _ => None,
        }
    }

    fn new_dict(&mut self, entries: &[Value]) -> Value {
        self.content_bytes += size_of_val(entries);
        self.dicts.push(entries.to_vec());
        Value::new(Kind::Dict, self.dicts.len() - 1)
    }

    fn append_slowly(&mut self, list: Value, items: &[Value]) -> Option<Value> {
        let index = match list.kind() {
            Kind::Ignored => return Some(list),
            _ if items.is_empty() => return Some(list),
            Kind::List => list.index(),
            // A few bytes of input can cause a long list to be copied, so the limit is checked here
            // too, before the next `check_limits`.
            _ if self.content_bytes > self.max_content_bytes => return None,
            _ => {
                let contents = match items.iter().find(|item| item.is(Kind::Event)) {
                    Some(first) if list.is(Kind::EmptyList) => {
                        List::Events(first.index()..first.index())
                    }
                    _ => List::Values(self.items(list)?.into_owned()),
                };
                if let List::Values(values) = &contents {
                    self.content_bytes += size_of_val(&values[..]);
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
                self.content_bytes += rows.len() * size_of::<Value>();
                self.lists[index] = List::Values(event_values(rows.clone()));
            }
        }
        if let List::Values(values) = &mut self.lists[index] {
            self.content_bytes += size_of_val(items);
            values.extend(items);
        }
        Some(Value::new(Kind::List, index))
    }

    /// Interns `items` as a stack, if they are all frames.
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
            self.content_bytes += size_of_val(&self.scratch[..]);
            self.frame_lists.insert_full(self.scratch[..].into()).0
        });
        Some(Value::new(Kind::Stack, index))
    }

    /// Stores a dict with these fields as an event or a frame. Returns `None` if it is neither.
    #[inline(always)]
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

    /// Returns the event, or `None` for an unknown action. The error is the key whose value is
    /// missing or invalid.
    #[inline(always)]
    fn fold_event(&mut self, fields: &Fields) -> Result<Option<Event>, Key> {
        let field = |key: Key| fields[key as usize];
        if !field(Key::Action).is(Kind::Str) {
            return Err(Key::Action);
        }
        let action_index = field(Key::Action).index().wrapping_sub(Key::TEXTS.len());
        let Some(&(_, action)) = ACTIONS.get(action_index) else { return Ok(None) };
        let int = |key| self.as_int(field(key));
        let [address, size, time_us, stream] =
            [int(Key::Addr), int(Key::Size), int(Key::TimeUs), int(Key::Stream)];
        let valid_size = self.as_size(field(Key::Size)).ok_or(Key::Size);
        let (address, size) = match action {
            Action::Snapshot | Action::Annotate => (address.unwrap_or(0), size.unwrap_or(0)),
            Action::Oom => (int(Key::DeviceFree).unwrap_or(0), valid_size?),
            _ => (address.ok_or(Key::Addr)?, valid_size?),
        };
        let time_us = time_us.unwrap_or(0);
        let lane = Lane { stream: stream.unwrap_or(0), pool: self.as_pool(field(Key::PoolId)) };
        let stack = self.as_stack(field(Key::Frames)).ok_or(Key::Frames)?;
        Ok(Some(Event {
            stack,
            lane: self.lanes.intern(lane),
            time_us,
            ..Event::new(action, address, size)
        }))
    }

    fn fold_frame(&mut self, fields: &Fields) -> Option<Value> {
        let [file, name, line] =
            [Key::Filename, Key::Name, Key::Line].map(|key| fields[key as usize]);
        if !(file.is(Kind::Str) && name.is(Kind::Str)) {
            return None;
        }
        // PyTorch writes -1 or 2^64-1 where it does not know the line.
        let line = line.as_inline().and_then(|line| line.try_into().ok()).unwrap_or(0);
        let next = self.frame_ids.len();
        let index = *self.frame_indices.entry((file.index(), name.index(), line)).or_insert(next);
        if index == next {
            let [file, name] = [file, name]
                .map(|string| &self.strings[string.index()])
                .map(|bytes| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME_LEN)]));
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
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    let native = matches!(name, "" | "??" | "<invalid>" | "<artificial>")
        || NATIVE.contains(&extension)
        || name.contains(".so.")
        || (extension.is_empty() && file.contains("/include/"));
    if native { FrameKind::Native } else { FrameKind::Python }
}
