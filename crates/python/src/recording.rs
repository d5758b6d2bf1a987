//! Opening and closing recordings, and what Python tells them on the way.

use std::collections::HashMap;
use std::path::PathBuf;

use memgauge_policy::{launch, metrics, size};
use memgauge_recorder::writer::Settings;
use memgauge_recorder::{self as recorder, Options, RecordingId, StepResult};
use memgauge_trace::{Metadata, Outcome, Rank};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

pub fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[pyclass(frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct Recording(RecordingId);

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
        let options = Options { settings: Settings { folder, rank, metadata }, lazy };
        Ok(Self(py.detach(|| recorder::start(options, &live))?))
    }

    #[staticmethod]
    fn rank_from_environment() -> Option<(u32, Option<u32>)> {
        launch::rank(&environment)
    }

    fn stop(&self, py: Python<'_>, outcome: &str) -> PyResult<Option<PathBuf>> {
        let outcome = match outcome {
            "finished" => Outcome::Finished,
            "raised" => Outcome::Raised,
            "interrupted" => Outcome::Interrupted,
            "step_limit" => Outcome::StepLimit,
            _ => return Err(PyValueError::new_err(format!("no such outcome: {outcome}"))),
        };
        Ok(py.detach(|| recorder::stop(self.0, outcome)))
    }
}

/// Where a recording stands after a step.
#[pyclass(frozen)]
pub struct Step(StepResult);

#[pymethods]
impl Step {
    #[getter]
    fn number(&self) -> u64 {
        self.0.number
    }

    #[getter]
    fn accelerator(&self) -> Option<(&'static str, u8)> {
        self.0.accelerator.map(|device| (device.kind.name(), device.index))
    }

    fn cpu_metrics<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metrics::of_uncached_device(self.0.cpu_usage.requested, self.0.cpu_peak.requested)
            .into_py_dict(py)
    }
}

/// Has an entry for each recording that counted the step.
#[pyfunction]
pub fn step(manual: bool) -> HashMap<Recording, Step> {
    recorder::step(manual).into_iter().map(|(id, result)| (Recording(id), Step(result))).collect()
}

/// An entry of `gc.callbacks`. Being native, it adds no frame and little time to a collection.
#[pyfunction]
pub fn on_gc(phase: &str, info: &Bound<'_, PyDict>) {
    if phase == "start" {
        return recorder::gc_started();
    }
    let number = |key| info.get_item(key).ok().flatten().and_then(|it| it.extract::<u64>().ok());
    recorder::gc_finished(
        number("generation").unwrap_or(0) as u8,
        number("collected").unwrap_or(0),
    );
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
