//! Tells apart the kinds of object that a census treats differently. No Python code runs.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyString};

use super::{ALIGNMENT, Object};
use crate::objects::is_builtin_container;

/// A longer dictionary whose keys are words is more likely a cache.
const LONGEST_TABLE_OF_NAMES: usize = 2048;
/// Outside a series, a shorter text is not worth weighing.
const LONG_TEXT: usize = 4096;
/// An integer in this range is most likely a pointer, as ctypes gives for `malloc` or `cudaMalloc`.
const ADDRESSES: std::ops::Range<u64> = 1 << 44..1 << 48;

/// `Scale` in scales.py.
#[derive(FromPyObject)]
pub struct Scale<'py> {
    pub size_of: Option<Object<'py>>,
    pub header_bytes: u64,
    pub is_native: bool,
    pub length_of: Option<Object<'py>>,
    pub inspect: Option<Object<'py>>,
}

/// Of a built-in container, past any method of a subclass.
pub fn length(container: &Object<'_>, scale: &Scale<'_>) -> PyResult<usize> {
    match &scale.length_of {
        Some(_) if is_builtin_container(container) => container.len(),
        Some(length_of) => length_of.call1((container,))?.extract(),
        None => Ok(0),
    }
}

pub fn is_small_atom(object: &Object<'_>) -> bool {
    let is_text = object.is_exact_instance_of::<PyString>() || object.is_exact_instance_of::<PyBytes>();
    object.is_none()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyInt>()
        || (is_text && object.len().is_ok_and(|length| length < LONG_TEXT))
}

/// Whether it is the attributes of an object, a class or a module, or a container's submodules.
pub fn is_table_of_names(object: &Object<'_>, length: usize) -> bool {
    let Ok(table) = object.cast::<PyDict>() else { return false };
    let is_name =
        |key: &str| key == "0" || key.chars().all(|letter| letter == '_' || letter.is_ascii_alphabetic());
    let first = table.iter().next().and_then(|(key, _)| key.cast_into::<PyString>().ok());
    first.is_some_and(|key| {
        key.to_str().is_ok_and(|key| key == "__name__" || (length <= LONGEST_TABLE_OF_NAMES && is_name(key)))
    })
}

pub fn is_address(object: &Object<'_>) -> bool {
    let is_in_range = |number: u64| ADDRESSES.contains(&number) && number.is_multiple_of(ALIGNMENT);
    object.is_exact_instance_of::<PyInt>() && object.extract().is_ok_and(is_in_range)
}
