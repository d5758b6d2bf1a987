//! Reads objects back from the heap.

use std::borrow::Cow;

use memgauge_trace::{Event, MAX_STACK_DEPTH, StackId};

use super::{Heap, List, event_values, fields};
use crate::keys::Key;
use crate::value::{Kind, Value};

impl Heap {
    /// How many events and dicts there are.
    pub fn object_count(&self) -> usize {
        self.events.len() + self.dicts.len()
    }

    #[inline(always)]
    pub fn as_int(&self, value: Value) -> Option<u64> {
        value.as_inline().or_else(|| value.is(Kind::WideInt).then(|| self.wide_ints[value.index()]))
    }

    /// Returns the integer, unless it was negative in the file.
    #[inline(always)]
    pub fn as_size(&self, value: Value) -> Option<u64> {
        self.as_int(value).filter(|&size| size as i64 >= 0)
    }

    pub fn as_bytes(&self, value: Value) -> Option<&[u8]> {
        value.is(Kind::Str).then(|| &*self.strings[value.index()])
    }

    #[inline(always)]
    pub fn as_pool(&self, value: Value) -> (u64, u64) {
        if value.is(Kind::Pair) { self.pairs[value.index()] } else { (0, 0) }
    }

    /// Returns the stack for a list of frames. An absent list is the empty stack.
    #[inline(always)]
    pub fn as_stack(&mut self, value: Value) -> Option<StackId> {
        match value.kind() {
            Kind::Stack => Some(self.stack_ids[value.index()]),
            Kind::EmptyList | Kind::None => Some(StackId::EMPTY),
            _ => self.unfolded_stack(value),
        }
    }

    #[cold]
    fn unfolded_stack(&mut self, value: Value) -> Option<StackId> {
        let Some(List::Values(items)) = self.as_list(value) else { return None };
        let items = &items[..items.len().min(MAX_STACK_DEPTH)];
        let key = (value.index(), items.len());
        if let Some(&stack) = self.long_stacks.get(&key) {
            return Some(stack);
        }
        let mut frames = items.to_vec();
        for frame in frames.iter_mut().filter(|frame| !frame.is(Kind::Frame)) {
            *frame = self.fold_frame(&fields(self.entries(*frame)?))?;
        }
        let stack = self.fold_stack(&frames).map(|it| self.stack_ids[it.index()])?;
        self.long_stacks.insert(key, stack);
        Some(stack)
    }

    /// Like [`Self::fold_event`], for an item of a trace.
    pub fn as_event(&mut self, value: Value) -> Result<Option<Event>, Key> {
        match value.kind() {
            Kind::Event => Ok(Some(self.events.columns().get(value.index()))),
            Kind::UnknownEvent => Ok(None),
            _ => self.fold_event(&fields(self.entries(value).ok_or(Key::Action)?)),
        }
    }

    pub fn as_list(&self, value: Value) -> Option<&List> {
        value.is(Kind::List).then(|| &self.lists[value.index()])
    }

    /// The items of any kind of list.
    pub fn items(&self, value: Value) -> Option<Cow<'_, [Value]>> {
        Some(match value.kind() {
            Kind::EmptyList => Cow::Borrowed(&[]),
            Kind::Pair => {
                let (first, second) = self.pairs[value.index()];
                vec![Value::inline(first)?, Value::inline(second)?].into()
            }
            Kind::Stack => {
                let frames = self.frame_lists[value.index()].iter();
                frames.map(|&frame| Value::new(Kind::Frame, frame as usize)).collect()
            }
            _ => match self.as_list(value)? {
                List::Events(rows) => event_values(rows.clone()).into(),
                List::Values(values) => values.into(),
            },
        })
    }

    /// Returns the alternating keys and values of a dict that was not folded.
    pub fn entries(&self, dict: Value) -> Option<&[Value]> {
        match dict.kind() {
            Kind::EmptyDict => Some(&[]),
            Kind::Dict => Some(&self.dicts[dict.index()]),
            _ => None,
        }
    }

    /// The value under `key`, or `NONE`.
    pub fn get(&self, dict: Value, key: Key) -> Value {
        let mut entries = self.entries(dict).unwrap_or_default().chunks_exact(2);
        let entry =
            entries.rfind(|entry| entry[0].is(Kind::Str) && entry[0].index() == key as usize);
        entry.map_or(Value::NONE, |entry| entry[1])
    }
}
