//! All that relies on private interfaces of CPython, PyTorch and the loader. Linux only.

mod cpu;
mod imports;
mod memory;
mod python;

pub use cpu::{CpuHooks, same_allocator};
pub use python::{Interpreter, Walker, prove_interpreter};
