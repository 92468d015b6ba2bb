//! What Python's own functions cannot do harmlessly. This is all of the crate's `unsafe` code.
//!
//! `gc.get_objects` and `gc.get_referents` cannot be cut short, and they raise audit events, whose hooks are
//! Python code. Each function here needs the GIL, which its `Python` or `Bound` argument proves.
#![allow(unsafe_code)]

mod code;

use std::ffi::{CStr, c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;

pub use code::*;

use crate::Object;

/// Stops the cycle collector while it lives. A collection would run finalizers, and release the garbage that
/// a search is looking for.
pub struct CollectorOff<'py>(Option<Python<'py>>);

impl<'py> CollectorOff<'py> {
    pub fn new(py: Python<'py>) -> Self {
        // SAFETY: The GIL is held.
        Self((unsafe { ffi::PyGC_Disable() } == 1).then_some(py))
    }
}

impl Drop for CollectorOff<'_> {
    fn drop(&mut self) {
        if self.0.is_some() {
            // SAFETY: The GIL is held.
            unsafe { ffi::PyGC_Enable() };
        }
    }
}

/// An attribute of `sys`. `import` may be a function of the job's.
pub fn sys<'py>(py: Python<'py>, name: &CStr) -> PyResult<Object<'py>> {
    // SAFETY: The function returns a borrowed reference, or null.
    let found = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PySys_GetObject(name.as_ptr())) };
    found.ok_or_else(|| {
        pyo3::exceptions::PyAttributeError::new_err(format!("sys has no {}", name.to_string_lossy()))
    })
}

pub fn reference_count(object: &Object<'_>) -> isize {
    // SAFETY: The object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

pub fn is_tracked(object: &Object<'_>) -> bool {
    // SAFETY: The object is alive.
    unsafe { ffi::PyObject_GC_IsTracked(object.as_ptr()) == 1 }
}

/// The instance's `__dict__`, past any descriptor of its class.
pub fn instance_dict<'py>(object: &Object<'py>) -> PyResult<Object<'py>> {
    // SAFETY: The function takes any object, and returns a new reference or sets an error.
    unsafe {
        Bound::from_owned_ptr_or_err(
            object.py(),
            ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()),
        )
    }
}

/// Gives `visit` the objects that this one refers to, as the collector knows them, until it returns false.
/// It must not change the object.
pub fn each_referent<'py, Visit: FnMut(Object<'py>) -> bool>(object: &Object<'py>, visit: Visit) {
    unsafe extern "C" fn call<'py, Visit: FnMut(Object<'py>) -> bool>(
        referent: *mut ffi::PyObject,
        state: *mut c_void,
    ) -> c_int {
        // SAFETY: `state` is the pair below, and the referent is null or alive.
        unsafe {
            let (py, visit) = &mut *state.cast::<(Python<'py>, Visit)>();
            c_int::from(!Bound::from_borrowed_ptr_or_opt(*py, referent).is_none_or(visit))
        }
    }
    let mut state = (object.py(), visit);
    // SAFETY: The collector calls this slot on every object that it tracks.
    unsafe {
        let slot = ffi::PyType_GetSlot(object.get_type_ptr(), ffi::Py_tp_traverse);
        if is_tracked(object) && !slot.is_null() {
            let traverse = std::mem::transmute::<*mut c_void, ffi::traverseproc>(slot);
            traverse(object.as_ptr(), call::<Visit>, (&raw mut state).cast());
        }
    }
}

/// The first `most` of those.
pub fn referents<'py>(object: &Object<'py>, most: usize) -> Vec<Object<'py>> {
    let mut found = Vec::new();
    each_referent(object, |referent| {
        found.push(referent);
        found.len() < most
    });
    found
}

/// Where an `ndarray`'s first element is. The caller has checked the class.
pub fn array_address(array: &Object<'_>) -> usize {
    // SAFETY: NumPy's ABI puts the pointer right after the object's header.
    unsafe { array.as_ptr().add(1).cast::<usize>().read() }
}

/// `PyGC_Head`, which precedes each tracked object. The low two bits of both links are flags.
#[repr(C)]
struct GcHead {
    next: usize,
    previous: usize,
}
/// `struct gc_generation`: the head of a circular list, a threshold and a count. There are three in a row.
const GENERATION_BYTES: usize = size_of::<GcHead>() + 2 * size_of::<c_int>();
const FLAGS: usize = 3;
pub const GENERATIONS: std::ops::Range<usize> = 0..3;

/// Gives `visit` the objects of one of the collector's generations, newest first, until it returns false.
/// It must not release an object, or raise an audit event, whose hook could let another thread do so.
pub fn each_tracked<'py>(
    py: Python<'py>,
    generation: usize,
    mut visit: impl FnMut(Object<'py>) -> bool,
) -> PyResult<()> {
    if py.version_info() >= (3, 16) {
        // The structures below have only been tested up to Python 3.15.
        let all = py.import("gc")?.call_method1("get_objects", (generation,))?;
        all.cast_into::<pyo3::types::PyList>()?.iter().rev().all(visit);
        return Ok(());
    }
    let newest = pyo3::types::PyList::empty(py);
    // SAFETY: This locates the collector's generations: a new list is the last object of the first, whose head
    // therefore follows it in the circular list. Objects
    // that `visit` makes are linked in behind the cursor. One with no references is being freed.
    unsafe {
        let head_at = |address: usize| &*std::ptr::with_exposed_provenance::<GcHead>(address & !FLAGS);
        let first_generation =
            head_at(newest.as_ptr().expose_provenance() - size_of::<GcHead>()).next & !FLAGS;
        drop(newest);
        let head = first_generation + generation * GENERATION_BYTES;
        let mut cursor = head_at(head).previous & !FLAGS;
        while cursor != head {
            let object = std::ptr::with_exposed_provenance_mut(cursor + size_of::<GcHead>());
            cursor = head_at(cursor).previous & !FLAGS;
            if ffi::Py_REFCNT(object) > 0 && !visit(Bound::from_borrowed_ptr(py, object)) {
                break;
            }
        }
    }
    Ok(())
}
