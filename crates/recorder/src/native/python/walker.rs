//! Turns the calling thread's frames into a stack of the writer's, quickly for a stack seen before.

use foldhash::HashMap;
use memgauge_trace::{FrameId, FrameKind, FrameView, StackId, Stacks};

use super::super::memory::Direct;
use super::Interpreter;
use super::code::Code;
use super::walk::{self, RawFrame};
use crate::writer::Writer;

const MAX_KNOWN_STACKS: usize = 100_000;

#[derive(Default)]
pub struct Walker {
    /// The stretch whose handles these are.
    stretch: u32,
    /// By a hash of the raw frames. At 64 bits, two of these collide in one run out of billions.
    stacks: HashMap<u64, StackId>,
    /// By address; `None` for what Python would not show.
    codes: HashMap<usize, Option<KnownCode>>,
}

struct KnownCode {
    code: Code,
    frames: HashMap<usize, FrameId>,
}

impl Walker {
    #[inline]
    pub fn stack(&mut self, interpreter: &Interpreter, writer: &mut Writer) -> StackId {
        if self.stretch != writer.stretch()
            || self.stacks.len() > MAX_KNOWN_STACKS
            || !interpreter.lifetimes.is_installed()
        {
            *self = Self { stretch: writer.stretch(), ..Self::default() };
        }
        // SAFETY: the layout is proven, and these are the calling thread's own frames, which stand
        // still and keep their code alive. Recording stops before the interpreter is torn down.
        let memory = unsafe { Direct::new() };
        let thread = interpreter.thread_state();
        let mut hash = 0;
        walk::frames(&interpreter.layout, &memory, thread, |frame| hash = mix(hash, frame));
        match self.stacks.get(&hash) {
            Some(&stack) => stack,
            None => {
                let stack = self.learn(interpreter, &memory, thread, writer.stacks());
                self.stacks.insert(hash, stack);
                stack
            }
        }
    }

    #[cold]
    fn learn(
        &mut self,
        interpreter: &Interpreter,
        memory: &Direct,
        thread: usize,
        stacks: &mut Stacks,
    ) -> StackId {
        let mut frames = Vec::new();
        walk::frames(&interpreter.layout, memory, thread, |raw| {
            let known = self.codes.entry(raw.code).or_insert_with(|| {
                let code = Code::read(interpreter, memory, raw.code).filter(|it| !it.is_shim())?;
                Some(KnownCode { code, frames: HashMap::default() })
            });
            let Some(KnownCode { code, frames: by_instruction }) = known else { return };
            frames.push(*by_instruction.entry(raw.instruction).or_insert_with(|| {
                let Code { file, scope, name, .. } = &*code;
                let line = code.line(&interpreter.layout, raw);
                stacks.intern(FrameView { kind: FrameKind::Python, file, scope, name, line })
            }));
        });
        stacks.stack_of(frames.into_iter())
    }

    /// Forgets a code object that is being freed.
    pub fn forget(&mut self, code: usize) {
        if self.codes.remove(&code).is_some() {
            self.stacks = HashMap::default();
        }
    }
}

/// One folded multiplication a frame, which runs while the next frame is being loaded.
#[inline(always)]
fn mix(hash: u64, frame: RawFrame) -> u64 {
    let left = hash ^ frame.code as u64 ^ 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(left) * u128::from(frame.instruction as u64 ^ 0xd6e8_feb8_6659_fd93);
    product as u64 ^ (product >> 64) as u64
}
