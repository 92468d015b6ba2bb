//! Reads the calling thread's Python frames without the GIL.
//!
//! Taking the GIL in a hook could deadlock with a thread that holds it and waits for the
//! allocator. There is no need to: a thread's own frames cannot change while it is in here, each
//! frame keeps its code object alive, and the parts of a code object that are read never change.

mod layout;
mod line_table;

use std::ffi::{CStr, c_char};
use std::mem::transmute;
use std::slice;

use layout::Layout;
pub(crate) use line_table::LineTable;

use crate::{Unavailable, system};

/// Values of a frame's `owner`. From `OWNED_BY_C` up, a frame only marks an entry from C.
const OWNED_BY_GENERATOR: u8 = 1;
const OWNED_BY_C: u8 = 3;
/// From 3.14, a frame's references carry flags in their lowest bits.
const REFERENCE_FLAGS: usize = 3;

type ThisThreadState = unsafe extern "C" fn() -> usize;

/// The running interpreter, if its frames can be read.
#[derive(Clone, Copy)]
pub struct Interpreter {
    layout: Layout,
    this_thread_state: ThisThreadState,
}

/// A frame as it lies in memory. Equal ones very likely, but not surely, run the same code: a
/// code object can die and another take its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RawFrame {
    pub code: usize,
    line_table: usize,
    pub instruction: u32,
    /// The address of the first argument, in frames of the watched function. It is never followed.
    pub receiver: usize,
}

/// What names a code object and maps it to lines, borrowed from the object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CodeView<'a> {
    pub file: Text<'a>,
    pub function: Text<'a>,
    pub first_line: i32,
    pub line_table: &'a [u8],
}

/// A Python string's characters, each `width` bytes wide.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Text<'a> {
    pub bytes: &'a [u8],
    pub width: usize,
}

impl Text<'_> {
    pub fn decode(self) -> String {
        let characters = self.bytes.chunks_exact(self.width).map(|unit| match *unit {
            [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]),
            [a, b] => u16::from_ne_bytes([a, b]).into(),
            _ => unit[0].into(),
        });
        characters.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }
}

/// # Safety
/// `base + offset` must hold an aligned, initialised `T` that no other thread is writing.
unsafe fn read<T>(base: usize, offset: usize) -> T {
    // SAFETY: passed on to the caller.
    unsafe { ((base + offset) as *const T).read() }
}

impl Interpreter {
    pub fn find() -> Result<Self, Unavailable> {
        let (Some(version), Some(this_thread_state)) =
            (system::exported(c"Py_GetVersion"), system::exported(c"PyGILState_GetThisThreadState"))
        else {
            return Err(Unavailable::Python("on this system".into()));
        };
        // SAFETY: both are functions of Python's stable ABI with these signatures. The first
        // returns a static C string.
        let (version, this_thread_state) = unsafe {
            let version = transmute::<usize, unsafe extern "C" fn() -> *const c_char>(version);
            (
                CStr::from_ptr(version()).to_string_lossy(),
                transmute::<usize, ThisThreadState>(this_thread_state),
            )
        };
        let unknown = || Unavailable::Python(version.split(" (").next().unwrap_or_default().to_owned());
        Ok(Self { layout: layout::of_version(&version).ok_or_else(unknown)?, this_thread_state })
    }

    /// Fills `frames` with this thread's frames, innermost first. `watched` is the address of the
    /// code object whose receiver is wanted; its function must have an argument.
    pub(crate) fn walk(&self, watched: usize, frames: &mut Vec<RawFrame>) {
        let layout = &self.layout;
        frames.clear();
        // SAFETY: the thread state is this thread's own or null, the offsets are this version's,
        // and the module's comment says why what they lead to holds still.
        unsafe {
            let follow = |from, offset: &usize| if from == 0 { 0 } else { read::<usize>(from, *offset) };
            let mut frame = layout.to_frame.iter().fold((self.this_thread_state)(), follow);
            while frame != 0 {
                let code = read::<usize>(frame, layout.frame_code) & !REFERENCE_FLAGS;
                if let Some(instruction) = self.instruction(frame, code) {
                    let receiver = if code == watched { read(frame, layout.frame_locals) } else { 0 };
                    frames.push(RawFrame {
                        code,
                        line_table: read(code, layout.code_line_table),
                        instruction,
                        receiver: receiver & !REFERENCE_FLAGS,
                    });
                }
                frame = read(frame, layout.frame_previous);
            }
        }
    }

    /// The index of the running instruction, or `None` for a frame that Python itself would hide.
    ///
    /// # Safety
    /// `frame` must be one of this thread's frames, and `code` what its code field holds.
    unsafe fn instruction(&self, frame: usize, code: usize) -> Option<u32> {
        // SAFETY: the frame is live, and `code` is only followed once the owner shows it to be code.
        unsafe {
            let Some(inline) = self.layout.inline else {
                return u32::try_from(read::<i32>(frame, self.layout.frame_instruction)).ok();
            };
            let owner = read::<u8>(frame, inline.frame_owner);
            if owner >= OWNED_BY_C {
                return None;
            }
            let pointer = read::<usize>(frame, self.layout.frame_instruction);
            let index = u32::try_from(pointer.checked_sub(code + inline.code_instructions)? / 2).ok()?;
            (owner == OWNED_BY_GENERATOR || index >= read(code, inline.code_first_traceable)).then_some(index)
        }
    }

    /// # Safety
    /// `frame` must come from this thread's latest `walk`, with no Python code run since, and the
    /// view must be dropped before any runs.
    pub(crate) unsafe fn view<'a>(&self, frame: &RawFrame) -> CodeView<'a> {
        // SAFETY: the frame is still live, so its code object, and that object's strings, are too.
        unsafe {
            let length = read(frame.line_table, layout::LENGTH);
            CodeView {
                file: self.text(read(frame.code, self.layout.code_filename)),
                function: self.text(read(frame.code, self.layout.code_name)),
                first_line: read(frame.code, self.layout.code_first_line),
                line_table: slice::from_raw_parts(
                    (frame.line_table + layout::BYTES_DATA) as *const u8,
                    length,
                ),
            }
        }
    }

    /// # Safety
    /// `string` must be a live `str` that outlives the result.
    unsafe fn text<'a>(&self, string: usize) -> Text<'a> {
        // SAFETY: a compact string's characters follow its header. Other threads may intern the
        // string meanwhile, which leaves the bits that are read here as they are.
        unsafe {
            let state = read::<u8>(string, layout::STRING_STATE);
            let (width, compact, ascii) = (usize::from(state >> 2 & 7), state & 0x20 != 0, state & 0x40 != 0);
            if !compact || ![1, 2, 4].contains(&width) {
                return Text { bytes: b"<unknown>", width: 1 };
            }
            let data = string + if ascii { self.layout.ascii_data } else { self.layout.compact_data };
            let length = read::<usize>(string, layout::LENGTH);
            Text { bytes: slice::from_raw_parts(data as *const u8, length * width), width }
        }
    }

    pub(crate) fn lines(&self, view: &CodeView<'_>) -> LineTable {
        match self.layout.inline {
            Some(_) => LineTable::from_locations(view.line_table, view.first_line),
            None => LineTable::from_pairs(view.line_table, view.first_line),
        }
    }
}
