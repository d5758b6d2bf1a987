//! A streaming, data-only pickle reader. It imports nothing and calls nothing.

mod fast_path;
mod layouts;
mod machine;
pub mod op;
mod operand;

use std::io::{ErrorKind, Read};

use machine::Machine;

use crate::Error;
use crate::heap::Heap;
use crate::value::Value;

/// Small enough to stay in the processor's cache between the read and the parse.
const BUFFER_LEN: usize = 128 << 10;

/// Why the machine stopped.
pub enum Halt {
    /// The input ends inside the next opcode, which has had no effect yet.
    NeedMore,
    Stop,
    Corrupt(&'static str),
    Refused(Box<Error>),
}

impl From<Error> for Halt {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Refused(error.into())
    }
}

/// Reads one pickle, and returns its top-level object.
pub fn read(
    input: &mut dyn Read,
    heap: &mut Heap,
    disk_bytes: &dyn Fn() -> u64,
) -> Result<Value, Error> {
    let mut machine = Machine::new(heap);
    let mut buffer = vec![0; BUFFER_LEN];
    // `buffer[..len]` holds the file from `offset` on.
    let (mut len, mut offset) = (0, 0);
    loop {
        if len == buffer.len() {
            // One opcode fills the whole buffer. The machine limits an opcode's length, so this
            // growth is bounded.
            buffer.resize(len * 2, 0);
        }
        match input.read(&mut buffer[len..]) {
            Ok(0) => return Err(Error::CutOff),
            Ok(count) => len += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error.into()),
        }
        let (used, halt) = machine.run(&buffer[..len]);
        offset += used as u64;
        machine.check_limits(disk_bytes())?;
        match halt {
            Halt::NeedMore => {}
            Halt::Stop => return machine.result().ok_or(corrupt(offset, "it holds no object")),
            Halt::Corrupt(problem) => return Err(corrupt(offset, problem)),
            Halt::Refused(error) => return Err(*error),
        }
        buffer.copy_within(used..len, 0);
        len -= used;
    }
}

fn corrupt(at: u64, problem: &'static str) -> Error {
    Error::Pickle { at, problem }
}
