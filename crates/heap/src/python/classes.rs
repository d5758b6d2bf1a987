//! Tells objects by their class without running any of the job's code.
//!
//! A metaclass can make `isinstance`, and even a look at `__mro__`, run anything. Other threads and
//! signal handlers would then run too, while we hold every object.

use foldhash::HashMap;
use pyo3::ffi::PyTypeObject;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Remembers a verdict for each class by its address, so the objects must outlive it.
pub struct Sieve<'py> {
    wanted: Vec<Bound<'py, PyType>>,
    /// `type.__subclasscheck__`, which for two classes only compares their bases.
    check: Bound<'py, PyAny>,
    verdicts: HashMap<*mut PyTypeObject, bool>,
}

impl<'py> Sieve<'py> {
    pub fn new(py: Python<'py>, wanted: Vec<Bound<'py, PyType>>) -> PyResult<Self> {
        let check = py.get_type::<PyType>().getattr("__dict__")?.get_item("__subclasscheck__")?;
        Ok(Self { wanted, check, verdicts: HashMap::default() })
    }

    pub fn passes(&mut self, object: &Bound<'py, PyAny>) -> bool {
        *self.verdicts.entry(object.get_type_ptr()).or_insert_with(|| {
            let verdict = |base| self.check.call1((base, object.get_type()))?.is_truthy();
            self.wanted.iter().any(|base| verdict(base).unwrap_or(false))
        })
    }
}
