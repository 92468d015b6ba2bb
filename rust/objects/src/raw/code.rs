//! Reads functions, frames and generators. The caller of each function has checked the object's class.
//!
//! Their attributes, such as `f_code` and `__defaults__`, raise audit events. And before Python 3.13, reading
//! `f_locals` leaves a copy in the frame that keeps the variables' values alive.

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::referents;
use crate::{Object, address};

// These are public in every version, though not in the limited API.
unsafe extern "C" {
    fn PyFunction_GetCode(function: *mut PyObject) -> *mut PyObject;
    fn PyFunction_GetDefaults(function: *mut PyObject) -> *mut PyObject;
    fn PyFunction_GetKwDefaults(function: *mut PyObject) -> *mut PyObject;
}

/// In Python 3.10, the offset of a frame's `f_localsplus`. In 3.11 and 3.12, those of `f_frame`, of its
/// `localsplus`, and of `f_fast_as_locals`.
const LOCALS_310: usize = 352;
const INTERPRETER_FRAME: usize = 24;
const LOCALS_311: usize = 72;
const LOCALS_WERE_READ: usize = 46;
/// From Python 3.14, the low bits of a variable's slot are tags.
const TAGS: usize = 3;
const CO_OPTIMIZED: u32 = 1;

/// Names and values.
pub type Locals<'py> = Vec<(Object<'py>, Object<'py>)>;

/// Its code, its defaults, and those of its keyword arguments.
pub fn function_parts<'py>(function: &Object<'py>) -> [Option<Object<'py>>; 3] {
    [PyFunction_GetCode, PyFunction_GetDefaults, PyFunction_GetKwDefaults].map(|get| {
        // SAFETY: Given a function, each returns a borrowed reference or null.
        unsafe { Bound::from_borrowed_ptr_or_opt(function.py(), get(function.as_ptr())) }
    })
}

pub fn running_frame(py: Python<'_>) -> Option<Object<'_>> {
    // SAFETY: The function returns a borrowed reference, or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }
}

/// The frame of one entry of a traceback. An entry refers to the next one, and then to that.
pub fn frame_of_traceback<'py>(entry: &Object<'py>) -> Option<Object<'py>> {
    referents(entry, 2).pop()
}

pub fn frame_code<'py>(frame: &Object<'py>) -> Object<'py> {
    // SAFETY: Given a frame, the function returns a new reference.
    unsafe { Bound::from_owned_ptr(frame.py(), ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) }
}

/// A function's local variables.
pub fn frame_variables<'py>(frame: &Object<'py>) -> PyResult<Locals<'py>> {
    let (py, code) = (frame.py(), frame_code(frame));
    if code.getattr("co_flags")?.extract::<u32>()? & CO_OPTIMIZED == 0 {
        return Ok(Vec::new());
    }
    if py.version_info() >= (3, 13) {
        return frame.getattr("f_locals")?.call_method0("items")?.extract();
    }
    let (start, is_310) = (frame.as_ptr().cast::<*mut PyObject>(), py.version_info() < (3, 11));
    // SAFETY: The frame has a slot for each variable of its code, which is null or a reference.
    variables(&code, |slot| unsafe {
        let slots = if is_310 {
            start.byte_add(LOCALS_310)
        } else {
            start.byte_add(INTERPRETER_FRAME).read().cast::<*mut PyObject>().byte_add(LOCALS_311)
        };
        Bound::from_borrowed_ptr_or_opt(py, slots.add(slot).read())
    })
}

/// The code and the local variables of a generator or a coroutine, unless it has ended.
pub fn generator_variables<'py>(generator: &Object<'py>) -> PyResult<Option<(Object<'py>, Locals<'py>)>> {
    let referents = referents(generator, 4096);
    let first_of = |class| referents.iter().find(|each| is_builtin(each, class));
    // The offset of the variables in the frame that lies inside the generator.
    let offset = match generator.py().version_info().minor {
        10 => {
            return first_of("frame")
                .map(|frame| Ok((frame_code(frame), frame_variables(frame)?)))
                .transpose();
        }
        11 | 14 | 15 => 152,
        12 | 13 => 144,
        _ => return Ok(None),
    };
    let Some(code) = first_of("code") else { return Ok(None) };
    let found = variables(code, |slot| {
        // SAFETY: The generator has a slot for each variable of its code. The value is only compared.
        let value = unsafe { generator.as_ptr().cast::<usize>().byte_add(offset).add(slot).read() };
        referents.iter().find(|each| address(each) == value & !TAGS).cloned()
    })?;
    Ok(Some((code.clone(), found)))
}

/// `value_in` gives what is in a slot of the code's frame.
fn variables<'py>(
    code: &Object<'py>,
    value_in: impl Fn(usize) -> Option<Object<'py>>,
) -> PyResult<Locals<'py>> {
    let names = |table| code.getattr(table)?.extract::<Vec<Object<'py>>>();
    let [plain, cells, free] = [names("co_varnames")?, names("co_cellvars")?, names("co_freevars")?];
    let is_among = |name: &Object<'_>, names: &[Object<'_>]| names.iter().any(|each| each.is(name));
    // From Python 3.11, an argument that is also a cell has one slot for both.
    let is_310 = code.py().version_info() < (3, 11);
    let own_cells = cells.iter().filter(|name| is_310 || !is_among(name, &plain));
    let variable = |(slot, name): (usize, &Object<'py>)| {
        let value = value_in(slot)?;
        // Until the function has started, such a slot has the argument itself.
        let is_cell = (is_among(name, &cells) || is_among(name, &free)) && is_builtin(&value, "cell");
        Some((name.clone(), if is_cell { referents(&value, 1).pop()? } else { value }))
    };
    Ok(plain.iter().chain(own_cells).chain(&free).enumerate().filter_map(variable).collect())
}

/// Once anything has read a frame's `f_locals`, Python 3.11 and 3.12 refill that copy before they next call a
/// tracer, and it then keeps the values alive. This takes the mark off, as that call would.
pub fn forget_locals_were_read(frame: &Object<'_>) {
    if matches!(frame.py().version_info().minor, 11 | 12) && is_builtin(frame, "frame") {
        // SAFETY: It is a frame, which has this byte in these versions.
        unsafe { frame.as_ptr().cast::<u8>().add(LOCALS_WERE_READ).write(0) };
    }
}

/// Whether the object's class is the interpreter's own of this name.
fn is_builtin(object: &Object<'_>, name: &str) -> bool {
    // SAFETY: The object is alive, and so is its class.
    let is_static = unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) } & ffi::Py_TPFLAGS_HEAPTYPE == 0;
    is_static && object.get_type().getattr("__name__").and_then(|own| own.eq(name)).unwrap_or(false)
}
