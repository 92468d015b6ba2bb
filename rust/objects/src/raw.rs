//! What Python's own functions cannot do harmlessly. This is all of the crate's `unsafe` code.
//!
//! `gc.get_objects` and `gc.get_referents` cannot be cut short, and before Python 3.13 reading `f_locals`
//! leaves a copy in the frame that keeps the variables' values alive. Each function here needs the GIL, which
//! its `Python` or `Bound` argument proves.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;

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

/// The first `most` objects that it refers to, as the collector knows them.
pub fn referents<'py>(object: &Object<'py>, most: usize) -> Vec<Object<'py>> {
    type Found = (Vec<*mut ffi::PyObject>, usize);
    unsafe extern "C" fn visit(referent: *mut ffi::PyObject, found: *mut c_void) -> c_int {
        // SAFETY: It is the `Found` below, which nothing else uses meanwhile.
        let (found, most) = unsafe { &mut *found.cast::<Found>() };
        found.push(referent);
        c_int::from(found.len() >= *most)
    }
    let mut found: Found = (Vec::new(), most);
    // SAFETY: The collector calls this slot on every object that it tracks. The object keeps its referents
    // alive until they have references of their own.
    unsafe {
        let slot = ffi::PyType_GetSlot(object.get_type_ptr(), ffi::Py_tp_traverse);
        if is_tracked(object) && !slot.is_null() {
            let traverse = std::mem::transmute::<*mut c_void, ffi::traverseproc>(slot);
            traverse(object.as_ptr(), visit, (&raw mut found).cast());
        }
        found.0.into_iter().filter_map(|each| Bound::from_borrowed_ptr_or_opt(object.py(), each)).collect()
    }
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
    // SAFETY: A new list is the last of the first generation, so that generation's head follows it. Objects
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

/// In Python 3.10, the offset of `f_localsplus`. In 3.11 and 3.12, those of `f_frame`, of its `localsplus`,
/// and of `f_fast_as_locals`.
const LOCALS_310: usize = 352;
const INTERPRETER_FRAME: usize = 24;
const LOCALS_311: usize = 72;
const LOCALS_WERE_READ: usize = 46;
const CO_OPTIMIZED: u32 = 1;

/// The names and values of a function's local variables. The caller has checked that it is a frame.
pub fn frame_variables<'py>(frame: &Object<'py>) -> PyResult<Vec<(Object<'py>, Object<'py>)>> {
    let (py, code) = (frame.py(), frame.getattr("f_code")?);
    if code.getattr("co_flags")?.extract::<u32>()? & CO_OPTIMIZED == 0 {
        return Ok(Vec::new());
    }
    if py.version_info() >= (3, 13) {
        return frame.getattr("f_locals")?.call_method0("items")?.extract();
    }
    let names = |table| code.getattr(table)?.extract::<Vec<Object<'py>>>();
    let [plain, cells, free] = [names("co_varnames")?, names("co_cellvars")?, names("co_freevars")?];
    let is_among = |name: &Object<'_>, names: &[Object<'_>]| names.iter().any(|each| each.is(name));
    let is_310 = py.version_info() < (3, 11);
    // From 3.11, an argument that is also a cell has one slot for both.
    let own_cells = cells.iter().filter(|name| is_310 || !is_among(name, &plain));
    let mut found = Vec::new();
    for (slot, name) in plain.iter().chain(own_cells).chain(&free).enumerate() {
        // SAFETY: The frame has a slot for each of these names, which is null or a reference.
        let value = unsafe {
            let start = frame.as_ptr().cast::<*mut ffi::PyObject>();
            let slots = if is_310 {
                start.byte_add(LOCALS_310)
            } else {
                start.byte_add(INTERPRETER_FRAME).read().cast::<*mut ffi::PyObject>().byte_add(LOCALS_311)
            };
            Bound::from_borrowed_ptr_or_opt(py, slots.add(slot).read())
        };
        let is_cell = is_among(name, &cells) || is_among(name, &free);
        let value = if is_cell { value.and_then(|cell| referents(&cell, 1).pop()) } else { value };
        found.extend(value.map(|value| (name.clone(), value)));
    }
    Ok(found)
}

/// Once anything has read a frame's `f_locals`, Python 3.11 and 3.12 refill that copy before they next call a
/// tracer, and it then keeps the values alive. This takes the mark off, as that call would.
pub fn forget_locals_were_read(frame: &Object<'_>) -> PyResult<()> {
    let (py, version) = (frame.py(), frame.py().version_info());
    if matches!(version.minor, 11 | 12) && frame.get_type().is(py.import("types")?.getattr("FrameType")?) {
        // SAFETY: It is a frame, which has this byte in these versions.
        unsafe { frame.as_ptr().cast::<u8>().add(LOCALS_WERE_READ).write(0) };
    }
    Ok(())
}
