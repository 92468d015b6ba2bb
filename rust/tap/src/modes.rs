//! Keeps torch's kernels from noticing the dispatch mode that estimates traffic.
//!
//! While any mode is on, torch assumes that tensors may be fakes. It then does in-place work out of
//! place, and picks other formulas for `prod`, `svdvals` and more, which changes both memory and
//! rounding. Kernels ask one function whether a mode is on, and the dispatcher asks another. So
//! answering the kernels with "no" shows our mode every operator of an otherwise ordinary step.
//!
//! Each thread has its own stack of modes, and autograd's threads borrow their caller's. So the answer
//! goes by what is on the asking thread's stack.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Unavailable;
use crate::slot::{Slot, imports_of};

type Enabled = unsafe extern "C-unwind" fn() -> bool;
type StackLength = unsafe extern "C-unwind" fn() -> i64;
/// Returns a reference to a `shared_ptr` to a `SafePyObject`, whose first field is the mode's address.
type StackAt = unsafe extern "C-unwind" fn(i64) -> *const *const usize;

/// It holds autograd and the composite operators of every device. The Python bindings ask
/// the same function in order to call the mode, and must hear the truth.
const KERNELS: &str = "libtorch_cpu.so";
const C10: &CStr = c"libc10.so";
/// `PyObject.ob_type`, which is part of Python's stable ABI.
const CLASS_OFFSET: usize = 8;

static ENABLED: Slot =
    Slot::new(C10, c"_ZN3c104impl21dispatch_mode_enabledEv", "c10::impl::dispatch_mode_enabled");
static STACK_LENGTH: Slot =
    Slot::new(C10, c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", "TorchDispatchModeTLS::stack_len");
static STACK_AT: Slot = Slot::new(
    C10,
    c"_ZN3c104impl20TorchDispatchModeTLS12get_stack_atEl",
    "TorchDispatchModeTLS::get_stack_at",
);
/// The address of our mode's class.
static HIDDEN_CLASS: AtomicUsize = AtomicUsize::new(0);

/// From now on, kernels overlook a mode of this one's class wherever it is alone on a thread's stack.
/// `mode` is the address of the calling thread's only mode. The first call patches torch.
pub fn hide_dispatch_mode(mode: usize) -> Result<(), Unavailable> {
    static PATCHED: OnceLock<Result<(), Unavailable>> = OnceLock::new();
    let patch = || {
        STACK_LENGTH.resolve()?;
        STACK_AT.resolve()?;
        // SAFETY: both have just been resolved.
        if unsafe { only_mode() } != Some(mode) {
            return Err(Unavailable::Modes);
        }
        // SAFETY: the hook has the signature that the symbol's mangled name and its header give.
        unsafe {
            ENABLED.patch_in(&mut imports_of([&ENABLED]), enabled as Enabled as usize, |library| {
                library.ends_with(KERNELS)
            })
        }
    };
    PATCHED.get_or_init(patch).clone()?;
    // SAFETY: the patch has succeeded.
    let class = unsafe { class_of_only_mode() }.ok_or(Unavailable::Modes)?;
    HIDDEN_CLASS.store(class, Ordering::SeqCst);
    Ok(())
}

/// # Safety
/// `STACK_LENGTH` and `STACK_AT` must have been resolved.
unsafe fn only_mode() -> Option<usize> {
    // SAFETY: both only read this thread's stack, which keeps its entry alive. A `shared_ptr` begins with
    // the pointer to its object, and that object is longer than the one word that is read.
    unsafe { (STACK_LENGTH.original::<StackLength>()() == 1).then(|| **STACK_AT.original::<StackAt>()(0)) }
}

/// # Safety
/// The patch must have shown that [`only_mode`] gives a Python object's address.
unsafe fn class_of_only_mode() -> Option<usize> {
    // SAFETY: the stack keeps the object alive, and its class is not followed.
    unsafe { only_mode().map(|mode| ((mode + CLASS_OFFSET) as *const usize).read()) }
}

unsafe extern "C-unwind" fn enabled() -> bool {
    // SAFETY: the hook is installed after its original has been resolved and `only_mode` checked.
    unsafe {
        ENABLED.original::<Enabled>()() && class_of_only_mode() != Some(HIDDEN_CLASS.load(Ordering::Relaxed))
    }
}
