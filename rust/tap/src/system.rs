//! The few services of the operating system that the tap needs. Elsewhere than on 64-bit Linux
//! they report that they are missing, and no hook is ever installed.

use std::cell::Cell;

pub(crate) use imp::{exported, find_definition, on_fork_in_child, redirect};

/// What a thread is for, going by the name that torch gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadKind {
    /// Runs backward for one GPU.
    Autograd,
    /// Serves gloo or NCCL.
    Collective,
    Other,
}

pub fn thread_kind() -> ThreadKind {
    thread_local! {
        static KIND: Cell<Option<ThreadKind>> = const { Cell::new(None) };
    }
    KIND.get().unwrap_or_else(|| {
        let name = imp::thread_name();
        let kind = if name.starts_with(b"pt_autograd") {
            ThreadKind::Autograd
        } else if name.starts_with(b"pt_gloo") || name.starts_with(b"gloo") || name.starts_with(b"pt_nccl") {
            ThreadKind::Collective
        } else {
            ThreadKind::Other
        };
        KIND.set(Some(kind));
        kind
    })
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod imp {
    use std::ffi::CStr;

    use crate::Unavailable;

    /// The address of a symbol that the executable or a global library exports.
    pub fn exported(name: &CStr) -> Option<usize> {
        // SAFETY: `name` is a C string, and `RTLD_DEFAULT` is always a valid handle.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// The address of a function that exactly one loaded library defines, global or not.
    pub fn find_definition(symbol: &CStr, shown: &'static str) -> Result<usize, Unavailable> {
        let find =
            |except| libdd_gotter::lookup_symbol(symbol.to_str().ok()?, except).map(|found| found.address);
        let first = find(0).ok_or(Unavailable::Symbol(shown))?;
        find(first).map_or(Ok(first), |_| Err(Unavailable::Ambiguous(shown)))
    }

    /// Points every import of `symbol` at `hook`, for good. Returns whether there were imports and
    /// all were patched.
    ///
    /// # Safety
    /// `hook` must have the symbol's signature and be ready to be called from any thread.
    pub unsafe fn redirect(symbol: &CStr, hook: usize) -> bool {
        // SAFETY: the caller's promise is the one that `hook_symbol` asks for.
        let patched = unsafe { libdd_gotter::hook_symbol(symbol, hook) };
        patched.is_ok_and(|patched| patched.entries_patched > 0 && patched.entries_failed == 0)
    }

    pub fn on_fork_in_child(handler: unsafe extern "C" fn()) {
        // SAFETY: Python never unloads an extension module, so the handler outlives the process.
        unsafe { libc::pthread_atfork(None, None, Some(handler)) };
    }

    pub fn thread_name() -> [u8; 16] {
        let mut name = [0; 16];
        // SAFETY: `PR_GET_NAME` writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        name
    }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
mod imp {
    use std::ffi::CStr;

    use crate::Unavailable;

    pub fn exported(_: &CStr) -> Option<usize> {
        None
    }

    pub fn find_definition(_: &CStr, _: &'static str) -> Result<usize, Unavailable> {
        Err(Unavailable::System)
    }

    pub unsafe fn redirect(_: &CStr, _: usize) -> bool {
        false
    }

    pub fn on_fork_in_child(_: unsafe extern "C" fn()) {}

    pub fn thread_name() -> [u8; 16] {
        [0; 16]
    }
}
