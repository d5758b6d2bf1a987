//! A snapshot as JSON, streamed into the same heap as a pickle.

use std::cell::Cell;
use std::fmt;
use std::io::{BufReader, Read};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

use crate::Error;
use crate::heap::{Heap, MAX_STRING_LEN};
use crate::value::Value;

/// Lists go to the heap in batches, as in a pickle, so that a trace is never held whole.
const BATCH: usize = 1000;

/// Reads one JSON value. `serde_json` bounds the nesting, and with it our recursion.
pub fn read(
    input: &mut dyn Read,
    heap: &mut Heap,
    stored: &dyn Fn() -> u64,
) -> Result<Value, Error> {
    let since = &Cell::new(0);
    let mut builder = Builder { heap, pending: Vec::new(), depth: 0, refusal: None, stored, since };
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(
        1 << 16,
        Watched { input, since },
    ));
    let root = builder.deserialize(&mut json).and_then(|root| json.end().map(|()| root));
    root.map_err(|error| match (builder.refusal, error.classify()) {
        (Some(refusal), _) => refusal,
        _ if since.get() > MAX_STRING_LEN => Error::Limit("a string or a gap longer than 64 MiB"),
        (_, Category::Eof) => Error::CutOff,
        (_, Category::Io) => std::io::Error::from(error).into(),
        _ => Error::Json(error.to_string()),
    })
}

/// Stops a string that has no end, which `serde_json` would gather whole.
struct Watched<'a> {
    input: &'a mut dyn Read,
    /// The bytes since the last value began.
    since: &'a Cell<usize>,
}

impl Read for Watched<'_> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let count = self.input.read(out)?;
        self.since.set(self.since.get() + count);
        if self.since.get() > MAX_STRING_LEN {
            Err(std::io::ErrorKind::InvalidData.into())
        } else {
            Ok(count)
        }
    }
}

struct Builder<'a> {
    heap: &'a mut Heap,
    /// The items of every container that is open.
    pending: Vec<Value>,
    depth: usize,
    /// The real reason behind an error that had to pass through serde.
    refusal: Option<Error>,
    stored: &'a dyn Fn() -> u64,
    since: &'a Cell<usize>,
}

impl Builder<'_> {
    fn refuse<E: de::Error>(&mut self, reason: Error) -> E {
        self.refusal = Some(reason);
        E::custom("refused")
    }

    fn flush(&mut self, list: Value, start: usize) -> Value {
        let list = self.heap.append(list, &self.pending[start..]);
        self.pending.truncate(start);
        list.unwrap_or(Value::IGNORED)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        // Once for each buffer of input.
        if self.since.take() > 0 {
            self.heap
                .check_room((self.stored)(), size_of_val(&self.pending[..]))
                .map_err(|limit| self.refuse(limit))?;
        }
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::NONE)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::small(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(self.heap.int(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(self.heap.int(value as u64))
    }

    /// A file that has been through JavaScript or a data frame may spell its integers as floats.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let whole = value as u64;
        Ok(if whole as f64 == value { self.heap.int(whole) } else { Value::IGNORED })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(self.heap.string(value.as_bytes()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let (start, mut list) = (self.pending.len(), Value::EMPTY_LIST);
        self.depth += 1;
        while let Some(item) = items.next_element_seed(&mut *self)? {
            self.pending.push(item);
            if self.pending.len() - start == BATCH {
                list = self.flush(list, start);
            }
        }
        self.depth -= 1;
        Ok(self.flush(list, start))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let start = self.pending.len();
        self.depth += 1;
        while let Some(key) = entries.next_key_seed(&mut *self)? {
            // These files reach gigabytes, so do not wait for the end. The format is an object
            // with `traceEvents`, or a bare list of events that each have a phase.
            if matches!(
                (self.depth, self.heap.as_bytes(key)),
                (1, Some(b"traceEvents")) | (2, Some(b"ph"))
            ) {
                return Err(self.refuse(Error::ProfilerTrace));
            }
            let value = entries.next_value_seed(&mut *self)?;
            self.pending.extend([key, value]);
        }
        self.depth -= 1;
        let dict = self.heap.set_items(Value::EMPTY_DICT, &self.pending[start..]);
        self.pending.truncate(start);
        Ok(dict.unwrap_or(Value::IGNORED))
    }
}
