//! Searches of Python's objects that must finish before another thread can run.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

/// `gc.get_objects`. The list must be gone before any Python code runs: another thread may be building
/// one of its tuples, and fails if anything else refers to that.
fn objects(py: Python<'_>, generation: Option<usize>) -> PyResult<Bound<'_, PyList>> {
    Ok(py.import("gc")?.call_method1("get_objects", (generation,))?.cast_into::<PyList>()?)
}

/// `classes` is one class, or a tuple of them.
#[pyfunction]
#[pyo3(signature = (classes, /, generation = None))]
pub fn instances_of<'py>(
    classes: &Bound<'py, PyAny>,
    generation: Option<usize>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let py = classes.py();
    let classes: Vec<_> =
        classes.cast::<PyTuple>().map_or_else(|_| vec![classes.clone()], |all| all.iter().collect());
    // `issubclass` would run the Python code of a metaclass such as `ABCMeta`.
    let is_subclass = py.get_type::<PyType>().getattr("__subclasscheck__")?;
    let is_wanted = |kind: Bound<'py, PyType>| {
        classes.iter().try_fold(false, |found, class| {
            PyResult::Ok(found || is_subclass.call1((class, &kind))?.is_truthy()?)
        })
    };
    let (mut found, mut verdicts) = (Vec::new(), FxHashMap::default());
    for object in objects(py, generation)? {
        let kind = object.get_type_ptr();
        let wanted = match verdicts.entry(kind) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(is_wanted(object.get_type())?),
        };
        if wanted {
            found.push(object);
        }
    }
    Ok(found)
}

/// The `most` objects that last entered a generation, newest first, without the plain tuples. Beside them are all
/// of its objects whose class is exactly one of `classes`.
#[pyfunction]
pub fn newest_objects<'py>(
    classes: &Bound<'py, PyTuple>,
    generation: usize,
    most: usize,
) -> PyResult<[Vec<Bound<'py, PyAny>>; 2]> {
    let (all, kinds) = (objects(classes.py(), Some(generation))?, classes.iter().collect::<Vec<_>>());
    let newest = all.iter().rev().filter(|object| !object.is_exact_instance_of::<PyTuple>()).take(most);
    let searched = if kinds.is_empty() { 0 } else { all.len() };
    let is_wanted =
        |object: &Bound<'py, PyAny>| kinds.iter().any(|kind| kind.as_ptr() == object.get_type_ptr().cast());
    Ok([newest.collect(), all.iter().take(searched).filter(is_wanted).collect()])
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
    let mut all = Vec::new();
    for generation in generations {
        all.extend(objects(py, Some(generation))?.iter().rev().take(most));
    }
    unreachable_among(py, all)
}

/// The ids of the garbage among the objects of the `weak` references and the `most` nearest ones that they lead
/// to, by the method of [`unreachable_objects`]. Other garbage may refer to them, so the `newest` objects of
/// each of the `generations` are judged too. Also says whether they lead to no more than `most`.
#[pyfunction]
pub fn garbage_behind<'py>(
    py: Python<'py>,
    weak: Vec<Bound<'py, PyAny>>,
    most: usize,
    generations: Vec<usize>,
    newest: usize,
) -> PyResult<(Vec<usize>, bool)> {
    let gc = py.import("gc")?;
    let (referents_of, is_tracked) = (gc.getattr("get_referents")?, gc.getattr("is_tracked")?);
    let mut all: Vec<_> = weak.into_iter().map(|each| each.call0()).collect::<PyResult<_>>()?;
    let (mut seen, mut read) = (FxHashSet::default(), 0);
    all.retain(|object| seen.insert(object.as_ptr()));
    while read < all.len() && all.len() < most {
        let object = all[read].clone();
        read += 1;
        if is_builtin_container(&object) && object.len()? > LONGEST_READ {
            continue;
        }
        for each in referents_of.call1((object,))?.cast_into::<PyList>()? {
            if seen.insert(each.as_ptr())
                && is_tracked.call1((&each,))?.is_truthy()?
                && !is_shared_code(&each)?
            {
                all.push(each);
            }
        }
    }
    let is_whole = read == all.len();
    for generation in generations {
        let new = objects(py, Some(generation))?.iter().rev().take(newest);
        all.extend(new.filter(|object| seen.insert(object.as_ptr())));
    }
    Ok((unreachable_among(py, all)?.iter().map(|object| object.as_ptr().addr()).collect(), is_whole))
}

/// A module, its globals, or a class that is not local to a function. These lead to all of the process.
fn is_shared_code(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    if let Ok(table) = object.cast_exact::<PyDict>() {
        return table.contains("__spec__");
    }
    if let Ok(class) = object.cast::<PyType>() {
        return Ok(!class.qualname()?.contains("<locals>")?);
    }
    Ok(object.is_instance_of::<PyModule>())
}

/// `all` must hold exactly one reference to each of its objects.
fn unreachable_among<'py>(
    py: Python<'py>,
    mut all: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let (referents_of, references_to) =
        (py.import("gc")?.getattr("get_referents")?, py.import("sys")?.getattr("getrefcount")?);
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
