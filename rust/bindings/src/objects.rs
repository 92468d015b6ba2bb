//! The searches of Python's objects, for Python.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use memprof_objects::{Census, CensusOptions, OwnCode};
use memprof_tap::reserve::{self, Loan};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::recorder::Recorder;

type Object<'py> = Bound<'py, PyAny>;
type Named<'py> = Vec<(String, Object<'py>)>;

/// Sets a walk's memory aside, since a failed allocation in Rust would abort a job that is at its limit.
pub fn loan() -> PyResult<Loan> {
    reserve::lend(memprof_objects::MAX_BYTES).ok_or_else(|| PyMemoryError::new_err("no room for a walk"))
}

#[pyfunction]
#[pyo3(signature = (class, /, limit = None))]
fn instances_of<'py>(
    class: &Object<'py>,
    limit: Option<(f64, OwnCode)>,
) -> PyResult<(Vec<Object<'py>>, bool)> {
    // With no limit there is no walk, and so next to no memory is needed.
    let loan = limit.as_ref().and_then(|_| loan().ok());
    memprof_objects::instances_of(class, limit.filter(|_| loan.is_some()))
}

#[pyfunction]
#[pyo3(signature = (root, name, *, objects))]
fn tensors_in<'py>(
    root: Object<'py>,
    name: &Bound<'py, pyo3::types::PyString>,
    objects: bool,
) -> PyResult<Named<'py>> {
    memprof_objects::tensors_in(root, &name.to_string_lossy(), objects)
}

#[pyfunction]
fn saved_tensors(losses: Object<'_>, most: usize, least_bytes: u64) -> PyResult<Named<'_>> {
    memprof_objects::saved_tensors(losses, most, least_bytes)
}

#[pyfunction]
fn length_at<'py>(
    py: Python<'py>,
    root: Option<Object<'py>>,
    steps: Vec<String>,
    code: OwnCode,
) -> PyResult<usize> {
    memprof_objects::length_at(py, root, &steps, &code)
}

#[pyfunction]
fn locals_of<'py>(py: Python<'py>, function: &str, names: Vec<String>) -> PyResult<Named<'py>> {
    memprof_objects::locals_of(py, function, &names)
}

#[pyfunction]
fn forget_locals_were_read(frame: &Object<'_>) {
    memprof_objects::forget_locals_were_read(frame);
}

#[pyfunction]
fn unchanged_file_bytes(buffers: Vec<(u64, u64)>) -> u64 {
    memprof_objects::unchanged_file_bytes(&buffers)
}

#[pyfunction]
fn take_census<'py>(
    py: Python<'py>,
    roots: Named<'py>,
    code: OwnCode,
    options: CensusOptions,
    recorder: Option<PyRef<'py, Recorder>>,
) -> PyResult<Census> {
    let _loan = loan()?;
    let block_bytes =
        |address| Some(recorder.as_ref()?.with(|engine| engine.devices().block_bytes(address)).ok()??.0);
    Census::take(py, roots, &code, &options, &block_bytes)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    memprof_objects::prepare(module.py())?;
    module.add_function(wrap_pyfunction!(instances_of, module)?)?;
    module.add_function(wrap_pyfunction!(tensors_in, module)?)?;
    module.add_function(wrap_pyfunction!(saved_tensors, module)?)?;
    module.add_function(wrap_pyfunction!(length_at, module)?)?;
    module.add_function(wrap_pyfunction!(locals_of, module)?)?;
    module.add_function(wrap_pyfunction!(forget_locals_were_read, module)?)?;
    module.add_function(wrap_pyfunction!(unchanged_file_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(take_census, module)?)
}
