//! Stands in for `signals` on systems that have none.

use std::io;
use std::thread::{Builder, JoinHandle};

/// Starts a thread.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name("memgauge".into()).spawn(work)
}

/// Would count a signal.
pub enum Trap {}

impl Trap {
    /// Always fails.
    pub fn set(_signal: i32) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Would give a function that gives the count.
    pub fn counter(&self) -> fn() -> u32 {
        match *self {}
    }

    /// Would give a function that tells whether the handler was replaced.
    pub fn replacement_check(&self) -> fn() -> bool {
        match *self {}
    }
}
