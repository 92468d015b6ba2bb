//! Notices when a code object that has been on a stack dies, since another can then take its address.
//!
//! No reference to a code object can be taken without the GIL, and Python 3.10 and 3.11 have no
//! watchers. So the type's destructor is wrapped.

use std::ffi::c_int;
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::system;

/// `offsetof(PyTypeObject, tp_dealloc)`, and `Py_tp_dealloc`.
const DESTRUCTOR_OFFSET: usize = 48;
const DESTRUCTOR_SLOT: c_int = 52;

type GetSlot = unsafe extern "C" fn(usize, c_int) -> usize;
type Destructor = unsafe extern "C-unwind" fn(usize);

static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
// The GIL passes between a frame's end, its code's death and the next code's birth, and orders these.
static DEATHS: AtomicU64 = AtomicU64::new(0);
/// A bit for each address that matters. Two addresses that share one only cost a needless count.
static FOLLOWED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

fn bit_of(code: usize) -> (&'static AtomicU64, u64) {
    let index = code / 16;
    (&FOLLOWED[index / 64 % FOLLOWED.len()], 1 << (index % 64))
}

/// Has the death of the code object at this address counted.
pub fn follow(code: usize) {
    let (word, bit) = bit_of(code);
    if word.load(Relaxed) & bit == 0 {
        word.fetch_or(bit, Relaxed);
    }
}

/// While this stands still, each address that is followed holds the same code.
#[inline]
pub fn count() -> u64 {
    DEATHS.load(Relaxed)
}

/// Wraps the destructor, once and for good. Returns whether it is wrapped.
pub fn install() -> bool {
    static INSTALLED: OnceLock<Option<()>> = OnceLock::new();
    let wrap = || {
        let (code_type, get_slot) = (system::exported(c"PyCode_Type")?, system::exported(c"PyType_GetSlot")?);
        // SAFETY: `PyType_GetSlot` has this signature in the stable ABI, and only reads the type. The
        // type is static, writable and longer than the offset, which is checked before it is written.
        unsafe {
            let original = transmute::<usize, GetSlot>(get_slot)(code_type, DESTRUCTOR_SLOT);
            ORIGINAL.store(original, SeqCst);
            let slot = AtomicUsize::from_ptr((code_type + DESTRUCTOR_OFFSET) as *mut usize);
            slot.compare_exchange(original, destroy as Destructor as usize, SeqCst, SeqCst).ok().map(drop)
        }
    };
    INSTALLED.get_or_init(wrap).is_some()
}

unsafe extern "C-unwind" fn destroy(code: usize) {
    let (word, bit) = bit_of(code);
    if word.load(Relaxed) & bit != 0 {
        DEATHS.fetch_add(1, Relaxed);
    }
    // SAFETY: `install` stored the destructor that this one stands in for.
    unsafe { transmute::<usize, Destructor>(ORIGINAL.load(SeqCst))(code) }
}
