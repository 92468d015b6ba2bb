//! Searches of Python's objects that must finish before another thread can run.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};

/// In Python, another thread could run meanwhile, and fail to finish a tuple that the list holds.
#[pyfunction]
pub fn instances_of<'py>(class: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    // `issubclass` would run the Python code of a metaclass such as `ABCMeta`.
    let is_subclass = class.py().get_type::<PyType>().getattr("__subclasscheck__")?;
    let objects = class.py().import("gc")?.call_method0("get_objects")?.cast_into::<PyList>()?;
    let mut found = Vec::new();
    for object in objects {
        if is_subclass.call1((class, object.get_type()))?.is_truthy()? {
            found.push(object);
        }
    }
    Ok(found)
}

/// `gc.get_referrers`, without the tuples that no object holds. Another thread may still be building
/// such a one, and fails if it is referred to. From Python, that thread could run before it was let go.
#[pyfunction]
pub fn referrers<'py>(objects: &Bound<'py, PyTuple>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let (py, gc) = (objects.py(), objects.py().import("gc")?);
    let ask = |name: &str, of: &Bound<'py, PyTuple>| -> PyResult<Vec<Bound<'py, PyAny>>> {
        let found: Vec<Bound<'py, PyAny>> = gc.call_method1(name, of)?.extract()?;
        Ok(found.into_iter().filter(|each| !each.is(of)).collect())
    };
    let (tuples, mut kept): (Vec<_>, Vec<_>) =
        ask("get_referrers", objects)?.into_iter().partition(PyAnyMethods::is_exact_instance_of::<PyTuple>);
    if !tuples.is_empty() {
        let holders = ask("get_referrers", &PyTuple::new(py, &tuples)?)?;
        let held = ask("get_referents", &PyTuple::new(py, holders)?)?;
        kept.extend(tuples.into_iter().filter(|tuple| held.iter().any(|each| each.is(tuple))));
    }
    Ok(kept)
}
