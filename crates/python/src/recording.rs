//! Opens and closes recordings, and passes information from Python to them.

use std::ffi::OsString;
use std::path::PathBuf;

use memgauge_launch::environment as launch;
use memgauge_recorder::writer::{Destination, Settings};
use memgauge_recorder::{self as recorder, Options, RecordingId};
use memgauge_trace::{Device, Metadata, Outcome, Rank};
use memgauge_units::size;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A dry run's view of `/dev/shm` is private to it, so it uses a folder that its supervisor sees.
fn ring_folder() -> Option<PathBuf> {
    let scratch = std::env::var_os(launch::variable::SCRATCH).map(PathBuf::from);
    scratch.or(cfg!(target_os = "linux").then(|| "/dev/shm".into()))
}

#[pyclass(frozen)]
pub struct Recording(pub RecordingId);

#[pymethods]
impl Recording {
    /// `facts` is JSON of the metadata that only Python knows.
    #[new]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        facts: &str,
        rank: Option<(u32, Option<u32>)>,
        lazy: bool,
        live: Vec<(u64, u64)>,
    ) -> PyResult<Self> {
        let facts =
            serde_json::from_str(facts).map_err(|it| PyValueError::new_err(it.to_string()))?;
        let metadata = Metadata {
            memgauge: env!("CARGO_PKG_VERSION").to_owned(),
            host: gethostname::gethostname().to_string_lossy().into_owned(),
            pid: std::process::id(),
            start_time_us: recorder::now_us(),
            job: launch::job(&environment),
            ..facts
        };
        let rank = rank.map(|(rank, world_size)| Rank { rank, world_size });
        let destination = Destination::File(
            Settings { folder, ring_folder: ring_folder(), rank, metadata }.into(),
        );
        Ok(Self(py.detach(|| recorder::start(Options { destination, lazy }, &live))?))
    }

    /// Starts a recording that keeps its latest `max_events` events in memory. With 0, it only
    /// counts the bytes on the CPU.
    #[staticmethod]
    fn in_memory(max_events: u64, live: Vec<(u64, u64)>) -> PyResult<Self> {
        let destination =
            if max_events == 0 { Destination::Nothing } else { Destination::Memory(max_events) };
        Ok(Self(recorder::start(Options { destination, lazy: false }, &live)?))
    }

    /// Ends a step with only the recorder's own statistics, and returns the CPU's peak bytes in
    /// that step.
    fn step(&self, manual: bool) -> u64 {
        let mut peak = 0;
        recorder::step(self.0, manual, |counts| {
            peak = counts.peak_of(Device::CPU).map_or(0, |peak| peak.requested);
            Vec::new()
        });
        peak
    }

    /// Returns the current and the peak bytes of CPU tensors.
    fn cpu_bytes(&self) -> (u64, u64) {
        let cpu = recorder::device_counters(self.0)
            .into_iter()
            .find(|it| !it.device.has_caching_allocator());
        cpu.map(|it| (it.usage.requested, it.totals.peak.requested)).unwrap_or_default()
    }

    fn has_memory(&self) -> bool {
        !recorder::device_counters(self.0).is_empty()
    }

    fn ooms(&self) -> u64 {
        recorder::device_counters(self.0).iter().map(|it| it.ooms).sum()
    }

    fn lead_device(&self) -> Option<(&'static str, u8)> {
        memgauge_job::lead_device(self.0).map(|device| (device.kind.name(), device.index))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| memgauge_job::save_history(self.0, &path))?)
    }

    #[staticmethod]
    fn rank_from_environment() -> Option<(u32, Option<u32>)> {
        launch::rank(&environment)
    }

    /// `exit_code` is that of a `SystemExit` that ends the recording. `ends_process` says that the
    /// process is about to exit, so that its true exit code belongs in the capture too.
    fn stop(
        &self,
        py: Python<'_>,
        outcome: &str,
        exit_code: u8,
        ends_process: bool,
    ) -> PyResult<()> {
        let outcome = match outcome {
            "finished" => Outcome::Finished,
            "raised" => Outcome::Raised,
            "interrupted" => Outcome::Interrupted,
            "step_limit" => Outcome::StepLimit,
            _ => {
                return Err(PyValueError::new_err(format!(
                    "memgauge does not know the outcome `{outcome}`"
                )));
            }
        };
        py.detach(|| {
            if let Some(capture) = recorder::stop(self.0, outcome) {
                recorder::add_exit_code(capture, exit_code, ends_process);
            }
        });
        Ok(())
    }
}

/// `os.path.realpath` of a folder that may be on a disk that hangs.
#[pyfunction]
pub fn real_path(py: Python<'_>, path: PathBuf) -> OsString {
    py.detach(|| recorder::real_path(path)).into()
}

#[pyfunction]
pub fn set_rank(rank: u32, world_size: u32) {
    recorder::set_rank(Rank { rank, world_size: Some(world_size) });
}

#[pyfunction]
pub fn count_cpu_tensors(live: Vec<(u64, u64)>) {
    recorder::count_cpu_tensors(&live);
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    size::parse(text).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
pub fn parse_size_cap(text: &str) -> PyResult<u64> {
    size::parse_cap(text).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
pub fn warn_once(message: &Bound<'_, pyo3::types::PyString>) {
    recorder::warn_once(&message.to_string_lossy());
}

#[pyfunction]
pub fn shut_down() {
    recorder::shut_down();
}

#[pyfunction]
pub fn is_listening() -> bool {
    recorder::is_listening()
}

#[pyfunction]
pub fn recorded_lines(known: usize) -> (Vec<(String, u32)>, usize) {
    recorder::recorded_lines(known)
}
