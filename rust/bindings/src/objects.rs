//! Searches of Python's objects that must finish before another thread can run.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};
use rustc_hash::FxHashMap;

/// `gc.get_objects`. The list must be gone before any Python code runs: another thread may be building
/// one of its tuples, and fails if anything else refers to that.
fn objects(py: Python<'_>, generation: Option<usize>) -> PyResult<Bound<'_, PyList>> {
    Ok(py.import("gc")?.call_method1("get_objects", (generation,))?.cast_into::<PyList>()?)
}

#[pyfunction]
#[pyo3(signature = (class, /, generation = None))]
pub fn instances_of<'py>(
    class: &Bound<'py, PyType>,
    generation: Option<usize>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    // `issubclass` would run the Python code of a metaclass such as `ABCMeta`.
    let is_subclass = class.py().get_type::<PyType>().getattr("__subclasscheck__")?;
    let (mut found, mut verdicts) = (Vec::new(), FxHashMap::default());
    for object in objects(class.py(), generation)? {
        let kind = object.get_type_ptr();
        let wanted = match verdicts.entry(kind) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(is_subclass.call1((class, object.get_type()))?.is_truthy()?),
        };
        if wanted {
            found.push(object);
        }
    }
    Ok(found)
}

/// The `most` objects that last entered a generation, newest first, without the plain tuples.
#[pyfunction]
pub fn newest_objects(py: Python<'_>, generation: usize, most: usize) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let newest = objects(py, Some(generation))?.iter().rev();
    Ok(newest.filter(|object| !object.is_exact_instance_of::<PyTuple>()).take(most).collect())
}
