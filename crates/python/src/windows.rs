//! Windows of steps, and their snapshots.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use memgauge_job::window;
use memgauge_job::{self as job, Target};
use pyo3::prelude::*;

use crate::lock;
use crate::recording::Recording;

#[pyclass(frozen)]
pub struct Window(Mutex<window::Window>);

#[pymethods]
impl Window {
    #[new]
    fn new(first: u64, last: Option<u64>) -> Self {
        Self(window::Window::new(first, last).into())
    }

    fn is_open(&self) -> bool {
        lock(&self.0).is_open()
    }

    fn is_recording(&self) -> bool {
        lock(&self.0).is_recording()
    }

    /// Returns whether to delete the earlier dump, whether to discard the recorded events, and
    /// whether to write a dump.
    fn step(&self, number: u64, manual: bool) -> (bool, bool, bool) {
        let actions = lock(&self.0).step(number, manual);
        (actions.delete_dump, actions.discard_events, actions.dump)
    }
}

#[pyclass(frozen)]
pub struct OomDumps(Mutex<window::OomDumps>);

#[pymethods]
impl OomDumps {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn is_due(&self, ooms: u64) -> bool {
        lock(&self.0).is_due(ooms)
    }

    fn covers(&self, ooms: u64) -> bool {
        lock(&self.0).covers(ooms)
    }
}

#[pyclass(frozen)]
pub struct Dumper(job::Dumper);

#[pymethods]
impl Dumper {
    #[new]
    fn new(folder: PathBuf) -> Self {
        Self(job::Dumper::new(folder))
    }

    fn listen(&self, signal: i32) -> PyResult<()> {
        Ok(self.0.dump_on_signal(signal)?)
    }

    /// Sets the recordings for the next snapshots. If `rank` is `None`, no snapshots are written.
    fn aim(&self, rank: Option<u32>, capture: &Recording, history: Option<&Recording>) {
        let history = history.map(|&Recording(id)| id);
        self.0.set_target(rank.map(|rank| Target { rank, capture: capture.0, history }));
    }

    fn dump(&self, py: Python<'_>, why: &str) -> PyResult<Option<OsString>> {
        Ok(py.detach(|| self.0.dump(why))?.map(Into::into))
    }
}

#[pyfunction]
pub fn unused_name(folder: PathBuf, stem: &str, tail: &str) -> OsString {
    job::unused_name(&folder, stem, tail).into()
}
