//! Keeps torch's kernels from noticing the dispatch mode that estimates traffic.
//!
//! While any mode is on, torch assumes that tensors may be fakes. It then does in-place work out of
//! place, and picks other formulas for `prod`, `svdvals` and more, which changes both memory and
//! rounding. Kernels ask one function whether a mode is on, and the dispatcher asks another. So
//! answering the kernels with "no" shows our mode every operator of an otherwise ordinary step.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Unavailable;
use crate::slot::{Slot, imports_of};

type Enabled = unsafe extern "C-unwind" fn() -> bool;
type StackLength = unsafe extern "C-unwind" fn() -> i64;

/// It holds autograd and the composite operators of every device. The Python bindings ask
/// the same function in order to call the mode, and must hear the truth.
const KERNELS: &str = "libtorch_cpu.so";
const C10: &CStr = c"libc10.so";

static ENABLED: Slot =
    Slot::new(C10, c"_ZN3c104impl21dispatch_mode_enabledEv", "c10::impl::dispatch_mode_enabled");
static STACK_LENGTH: Slot =
    Slot::new(C10, c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", "TorchDispatchModeTLS::stack_len");
static HIDING: AtomicBool = AtomicBool::new(false);

/// While `hide` holds, kernels overlook a mode that is alone on its thread's stack. The caller must
/// see to it that this is ours. The first call patches torch.
pub fn hide_dispatch_mode(hide: bool) -> Result<(), Unavailable> {
    static PATCHED: OnceLock<Result<(), Unavailable>> = OnceLock::new();
    let patch = || {
        STACK_LENGTH.resolve()?;
        // SAFETY: the hook has the signature that the symbol's mangled name and its header give.
        unsafe {
            ENABLED.patch_in(&mut imports_of([&ENABLED]), enabled as Enabled as usize, |library| {
                library.ends_with(KERNELS)
            })
        }
    };
    PATCHED.get_or_init(patch).clone()?;
    HIDING.store(hide, Ordering::SeqCst);
    Ok(())
}

unsafe extern "C-unwind" fn enabled() -> bool {
    // SAFETY: both were resolved before the hook was installed, and only read thread-local state.
    unsafe {
        ENABLED.original::<Enabled>()()
            && !(HIDING.load(Ordering::Relaxed) && STACK_LENGTH.original::<StackLength>()() == 1)
    }
}
