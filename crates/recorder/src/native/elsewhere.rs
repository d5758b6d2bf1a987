//! Stands in for the native recorder on systems other than Linux, where every proof fails.

use memgauge_trace::StackId;

use crate::writer::Writer;
use crate::{Doubt, KnownFrame};

const REASON: &str = "native recording works only on Linux";

pub enum CpuHooks {}

impl CpuHooks {
    pub fn find() -> Result<Self, Doubt> {
        Err(Doubt::new(REASON))
    }

    pub fn set_installed(&mut self, _wanted: bool) {}
}

pub enum Interpreter {}

impl Interpreter {
    pub fn watch_code(&self, _wanted: bool) {}
}

pub fn prove_interpreter(_minor: u8, _expected: &[KnownFrame]) -> Result<Interpreter, Doubt> {
    Err(Doubt::new(REASON))
}

#[derive(Default)]
pub struct Walker;

impl Walker {
    pub fn stack(&mut self, interpreter: &Interpreter, _writer: &mut Writer) -> StackId {
        match *interpreter {}
    }

    pub fn forget(&mut self, _code: usize) {}
}

/// Which storages came from the same allocator as `reference`. That cannot be told here.
pub fn same_allocator(_reference: (usize, u64), _storages: &[(usize, u64)]) -> Option<Vec<bool>> {
    None
}
