//! The answers that `memgauge.load` gives.

use std::path::PathBuf;

use memgauge_api::{Grouping, Limits, Selection, text};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Each answer is given as JSON and as text.
#[pyclass(frozen)]
pub struct Run(memgauge_api::Run);

#[pyfunction]
pub fn load(py: Python<'_>, paths: Vec<PathBuf>) -> Run {
    Run(py.detach(|| memgauge_api::summarise(Selection::of(&paths), &|_| {})))
}

#[pyfunction]
pub fn inspect(path: PathBuf) -> PyResult<String> {
    let traces =
        memgauge_api::inspect(path).map_err(|file| PyValueError::new_err(file.to_string()))?;
    Ok(traces.to_string())
}

#[pymethods]
impl Run {
    fn report(&self) -> PyResult<(String, String)> {
        Ok((json(serde_json::to_string(&self.0.report()))?, text::plain(&text::report(&self.0))))
    }

    fn peak(&self, by: &str) -> PyResult<(String, String)> {
        let by = Grouping::named(by).ok_or_else(|| {
            PyValueError::new_err(format!(
                "by must be one of {:?}, not {by:?}",
                Grouping::ALL.map(|(name, _)| name)
            ))
        })?;
        Ok((json(serde_json::to_string(&self.0.peak(by)))?, text::plain(&text::peak(&self.0, by))))
    }

    fn tune(
        &self,
        py: Python<'_>,
        tries: Vec<String>,
        capacity: Option<u64>,
    ) -> PyResult<(String, String)> {
        let tune = py.detach(|| memgauge_api::tune(&self.0, &tries, capacity));
        let tune = tune.map_err(|error| PyValueError::new_err(format!("{error:#}")))?;
        Ok((json(serde_json::to_string(&tune))?, text::plain(&text::tune(&tune))))
    }

    fn advise(&self, py: Python<'_>, capacity: Option<u64>) -> PyResult<(String, String)> {
        let cures = py.detach(|| memgauge_api::advise(&self.0, capacity));
        let cures = cures.map_err(|error| PyValueError::new_err(format!("{error:#}")))?;
        Ok((json(serde_json::to_string(&cures))?, text::plain(&text::advise(&self.0, &cures))))
    }

    /// The page of `export --format html`. It is `None` if there is no memory, or the file is gone.
    fn html(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| {
            let lead = self.0.lead()?;
            memgauge_export::html::render(
                &self.0,
                &lead,
                &memgauge_api::explore_file(&lead.file.path).ok()?,
            )
        })
    }

    fn leaks(&self) -> PyResult<(String, String)> {
        let leaks = self.0.leaks();
        Ok((json(serde_json::to_string(&leaks))?, text::plain(&text::leaks(&leaks))))
    }

    fn diff(&self, later: &Self) -> PyResult<(String, String)> {
        let diff =
            self.0.diff(&later.0).ok_or_else(|| PyValueError::new_err(text::NOTHING_TO_COMPARE))?;
        Ok((json(serde_json::to_string(&diff))?, text::plain(&text::diff(&diff))))
    }

    fn check(
        &self,
        max_peak: Option<u64>,
        max_reserved: Option<u64>,
        baseline: Option<&Self>,
        tolerance: Option<u64>,
        no_leaks: bool,
    ) -> PyResult<(String, String)> {
        let baseline = baseline.map(|baseline| &baseline.0);
        let check = self.0.check(Limits { max_peak, max_reserved, baseline, tolerance, no_leaks });
        Ok((json(serde_json::to_string(&check))?, text::plain(&text::check(&check))))
    }
}

fn json(result: serde_json::Result<String>) -> PyResult<String> {
    result.map_err(|error| PyValueError::new_err(error.to_string()))
}
