//! One function whose imports are redirected to a hook.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Unavailable;
use crate::system::{self, Imports};

/// Finds the imports of `slots`, which can then be patched.
pub fn imports_of<'a>(slots: impl IntoIterator<Item = &'a Slot>) -> Imports {
    Imports::of(&slots.into_iter().map(|slot| slot.symbol).collect::<Vec<_>>())
}

pub struct Slot {
    /// The library of torch whose idea of the function counts.
    library: &'static CStr,
    symbol: &'static CStr,
    shown: &'static str,
    original: AtomicUsize,
}

impl Slot {
    pub const fn new(library: &'static CStr, symbol: &'static CStr, shown: &'static str) -> Self {
        Self { library, symbol, shown, original: AtomicUsize::new(0) }
    }

    /// Finds the function, without hooking it.
    pub fn resolve(&self) -> Result<(), Unavailable> {
        self.original
            .store(system::find_definition(self.library, self.symbol, self.shown)?, Ordering::SeqCst);
        Ok(())
    }

    /// # Safety
    /// `hook` must have the symbol's signature.
    pub unsafe fn patch(&self, imports: &mut Imports, hook: usize) -> Result<(), Unavailable> {
        // SAFETY: passed on to the caller.
        unsafe { self.patch_in(imports, hook, |_| true) }
    }

    /// Patches only the libraries whose path is `wanted`.
    ///
    /// # Safety
    /// `hook` must have the symbol's signature.
    pub unsafe fn patch_in(
        &self,
        imports: &mut Imports,
        hook: usize,
        wanted: fn(&str) -> bool,
    ) -> Result<(), Unavailable> {
        // First, because another thread can enter the hook as soon as one import is patched.
        self.resolve()?;
        // SAFETY: the caller vouches for the signature, and the hook now has its original.
        let patched =
            unsafe { imports.redirect(self.symbol, self.original.load(Ordering::SeqCst), hook, wanted) };
        patched.then_some(()).ok_or(Unavailable::Symbol(self.shown))
    }

    /// The function itself.
    ///
    /// # Safety
    /// It must have been resolved, and `F` must be a pointer to a function of its signature.
    pub unsafe fn original<F>(&self) -> F {
        // SAFETY: a function pointer has the size of an address, and the caller vouches for the rest.
        unsafe { std::mem::transmute_copy(&self.original.load(Ordering::Acquire)) }
    }
}
