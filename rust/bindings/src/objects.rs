//! Searches of Python's objects that must finish before another thread can run.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};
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

/// Those of the `most` newest objects of each generation that nothing outside them leads to. It is the
/// collector's own method, and releases nothing: an object is in use if it has more references than the
/// others account for, or if one that is in use refers to it.
#[pyfunction]
pub fn unreachable_objects(
    py: Python<'_>,
    generations: Vec<usize>,
    most: usize,
) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let (referents_of, references_to) =
        (py.import("gc")?.getattr("get_referents")?, py.import("sys")?.getattr("getrefcount")?);
    let mut all = Vec::new();
    for generation in generations {
        all.extend(objects(py, Some(generation))?.iter().rev().take(most));
    }
    // Nothing else refers to the first, so it shows how many references the counting itself takes.
    all.insert(0, PyList::empty(py).into_any());
    let index: FxHashMap<_, _> = all.iter().enumerate().map(|(at, object)| (object.as_ptr(), at)).collect();
    let mut foreign: Vec<isize> =
        all.iter().map(|object| references_to.call1((object,))?.extract()).collect::<PyResult<_>>()?;
    let mut edges = Vec::with_capacity(all.len());
    for object in &all {
        let is_long = is_builtin_container(object) && object.len()? > LONGEST_READ;
        let referents =
            if is_long { PyList::empty(py) } else { referents_of.call1((object,))?.cast_into()? };
        let known: Vec<_> = referents.iter().filter_map(|each| index.get(&each.as_ptr()).copied()).collect();
        for at in &known {
            foreign[*at] -= 1;
        }
        edges.push(known);
    }
    let mut in_use: Vec<_> = foreign.iter().map(|count| *count > foreign[0]).collect();
    let mut waiting: Vec<_> = (0..all.len()).filter(|at| in_use[*at]).collect();
    while let Some(at) = waiting.pop() {
        waiting.extend(edges[at].iter().filter(|next| !std::mem::replace(&mut in_use[**next], true)));
    }
    // Another thread may be building a tuple, and fails if anything else refers to it.
    let garbage = all.into_iter().zip(in_use).skip(1).filter(|(_, in_use)| !in_use).map(|(object, _)| object);
    Ok(garbage.filter(|object| !object.is_exact_instance_of::<PyTuple>()).collect())
}

/// The items of a longer container are not read, and so count as in use.
const LONGEST_READ: usize = 1000;

pub fn is_builtin_container(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyList>()
        || object.is_exact_instance_of::<PyDict>()
        || object.is_exact_instance_of::<PyTuple>()
}
