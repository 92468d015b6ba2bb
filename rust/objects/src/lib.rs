//! The one walk of a job's Python objects, and the searches that use it: for the holders of tensors, for
//! what other objects weigh, and for reference cycles.
//!
//! A search is one call that keeps the GIL and runs no bytecode, and its result refers to none of the objects
//! that it met. So no thread of the job can run while a reference count is raised, which would make
//! `ndarray.resize` refuse. Nothing here may call a function that is written in Python, or one that releases
//! the GIL, as torch's operators do, and `PyO3`'s `intern!` on its first use. Nor may it raise an audit event.

mod census;
mod class;
mod collect;
mod contents;
mod garbage;
mod holders;
mod links;
mod pages;
mod paths;
mod raw;
mod roots;
mod sizes;
mod tensors;
mod walk;
mod weight;

use pyo3::prelude::*;

pub use census::{Census, CensusOptions, Part};
pub use collect::{instances_of, length_at, saved_tensors, tensors_in};
pub use holders::{EarlierModel, FoundHolders, HolderSearch, Start, Survivor, Suspects};
pub use pages::unchanged_file_bytes;
pub use raw::forget_locals_were_read;
pub use roots::{OwnCode, locals_of};
pub use walk::MAX_BYTES;

/// Has `PyO3` do now what it does once and with the GIL released: on its first iterator and its first error.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let empty = pyo3::types::PyList::empty(py);
    let _ = (empty.try_iter()?.size_hint(), empty.getattr("none"));
    Ok(())
}

type Object<'py> = Bound<'py, PyAny>;

fn address(object: &Object<'_>) -> usize {
    object.as_ptr().addr()
}
