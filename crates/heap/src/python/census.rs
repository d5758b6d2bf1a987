//! Finds the tensors that the job's variables lead to.

use std::collections::VecDeque;

use foldhash::HashSet;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::classes::Sieve;
use super::objects::is_tracked;
use super::referents::Referents;
use crate::growth::Census;

/// The search goes breadth first, so what it leaves out is far from any variable.
const MAX_OBJECTS: usize = 2_000_000;

/// The objects that some variables lead to.
pub struct Reachable<'py> {
    /// The tree in which they were found. Its tensors are not weighed yet.
    pub census: Census,
    /// The object of each of the tree's nodes. The variables' values come first.
    pub objects: Vec<Bound<'py, PyAny>>,
    /// The places of the tensors among them.
    pub tensors: Vec<usize>,
}

/// Each variable is a number that identifies it, and its value.
pub fn reachable_from<'py>(
    variables: Vec<(i64, Bound<'py, PyAny>)>,
    tensor_class: &Bound<'py, PyType>,
) -> PyResult<Reachable<'py>> {
    let gc = tensor_class.py().import("gc")?;
    let referents = Referents::new(&gc)?;
    let mut census = Census::default();
    census.nodes.extend(variables.iter().map(|it| (it.0 as u64, None)));
    let mut objects: Vec<_> = variables.into_iter().map(|it| it.1).collect();
    let (count, mut seen, mut tensors) = (objects.len(), HashSet::default(), Vec::new());
    let mut sieve = Sieve::new(gc.py(), vec![tensor_class.clone()])?;
    let mut is_tensor = |object: &Bound<'py, PyAny>| sieve.passes(object);
    // A tensor that is in a list belongs to that, even if a variable has it too.
    let (last, first): (Vec<_>, Vec<_>) = (0..count).partition(|&it| is_tensor(&objects[it]));
    let (mut open, mut last) = (VecDeque::from(first), last.into_iter());
    while let Some(node) = open.pop_front().or_else(|| last.next()) {
        let held = match node < count {
            true => PyList::new(gc.py(), [&objects[node]])?,
            false => referents.of(&objects[node])?,
        };
        for each in held {
            // What the collector does not track holds no tensor.
            if !is_tracked(&each) || seen.contains(&each.as_ptr()) {
                continue;
            }
            match is_tensor(&each) {
                true => tensors.push(objects.len()),
                false if objects.len() < MAX_OBJECTS => open.push_back(objects.len()),
                false => continue,
            }
            seen.insert(each.as_ptr());
            census.nodes.push((each.as_ptr() as u64, Some(node)));
            objects.push(each);
        }
    }
    Ok(Reachable { census, objects, tensors })
}
