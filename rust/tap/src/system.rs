//! The few services of the operating system that the tap needs. Elsewhere than on 64-bit Linux
//! they report that they are missing, and no hook is ever installed.

pub(crate) use imp::{
    Imports, MAPS_MEMORY, SEES_FORKS, around_fork, exported, find_definition, has_its_own_unwinder, map,
    on_fork_in_child, remap, thread_name, unmap,
};

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod imp {
    use std::ffi::{CStr, CString};
    use std::ptr::NonNull;

    use libdd_gotter::{DynamicInfo, PageProtGuard, elf64_r_sym, elf64_r_type};

    use crate::Unavailable;

    /// The relocation of a call that bypasses the PLT, on x86-64 and on 64-bit Arm. torch's other
    /// million relocations fill tables of virtual functions, and are slow to look through.
    const GLOB_DAT: [u32; 2] = [6, 1025];

    /// The address of a symbol that the executable or a global library exports.
    pub fn exported(name: &CStr) -> Option<usize> {
        // SAFETY: `name` is a C string, and `RTLD_DEFAULT` is always a valid handle.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// The address that a loaded library's own dependencies give `symbol`.
    fn seen_from(library: &CStr, symbol: &CStr) -> Option<usize> {
        // SAFETY: both are C strings. `RTLD_NOLOAD` loads nothing, and closing undoes the opening.
        unsafe {
            let handle = NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY))?;
            let address = libc::dlsym(handle.as_ptr(), symbol.as_ptr());
            libc::dlclose(handle.as_ptr());
            (!address.is_null()).then_some(address as usize)
        }
    }

    /// The function that `library` reaches when it calls `symbol`.
    pub fn find_definition(library: &CStr, symbol: &CStr, shown: &'static str) -> Result<usize, Unavailable> {
        let own = seen_from(library, symbol).ok_or(Unavailable::Symbol(shown))?;
        // A global definition may or may not win, depending on symbol versions.
        if exported(symbol).is_some_and(|global| global != own) {
            Err(Unavailable::Ambiguous(shown))
        } else {
            Ok(own)
        }
    }

    /// Whether the unwinder is linked into this library, as Zig does unless it is given libgcc's.
    pub fn has_its_own_unwinder() -> bool {
        // Not `_Unwind_Resume`: declaring it would tell the compiler that it cannot unwind.
        unsafe extern "C" {
            fn _Unwind_GetRegionStart();
        }
        let library_of = |address| {
            // SAFETY: the structure is four pointers, which `dladdr` fills in or leaves null.
            unsafe {
                let mut info: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(address, &raw mut info);
                info.dli_fbase
            }
        };
        library_of(_Unwind_GetRegionStart as *const _) == library_of(has_its_own_unwinder as *const _)
    }

    /// The slots through which the loaded libraries call some symbols.
    pub struct Imports {
        /// A symbol, a library, and the slot's address.
        slots: Vec<(&'static CStr, CString, usize)>,
        pages: PageProtGuard,
    }

    impl Imports {
        /// One pass takes tens of milliseconds, however many symbols it looks for.
        pub fn of(symbols: &[&'static CStr]) -> Self {
            let mut slots = Vec::new();
            libdd_gotter::iterate_libraries(|library, is_executable| {
                // SAFETY: the loader keeps the library mapped, and its name valid, during this call.
                let (info, name) = unsafe {
                    (
                        DynamicInfo::from_phdr(library),
                        (!library.dlpi_name.is_null()).then(|| CStr::from_ptr(library.dlpi_name)),
                    )
                };
                if let Some((info, name)) = info.zip(name).filter(|_| !is_executable) {
                    let direct =
                        info.relas().iter().filter(|slot| GLOB_DAT.contains(&elf64_r_type(slot.r_info)));
                    slots.extend(info.jmprels().iter().chain(direct).filter_map(|slot| {
                        let imported = info.sym_name(elf64_r_sym(slot.r_info))?;
                        let symbol = symbols.iter().find(|symbol| **symbol == imported)?;
                        Some((
                            *symbol,
                            name.to_owned(),
                            info.base_address() + usize::try_from(slot.r_offset).ok()?,
                        ))
                    }));
                }
                false
            });
            Self { slots, pages: PageProtGuard::new() }
        }

        /// Points the imports of `symbol` at `hook`, for good. Returns whether there were some and all
        /// were patched. A library with a copy of its own is left alone: torchvision, for one, ships a
        /// second CUDA runtime.
        ///
        /// # Safety
        /// `hook` must have the symbol's signature and be ready to be called from any thread.
        pub unsafe fn redirect(
            &mut self,
            symbol: &CStr,
            original: usize,
            hook: usize,
            wanted: fn(&str) -> bool,
        ) -> bool {
            let slots = self.slots.iter().filter(|(imported, library, _)| {
                *imported == symbol
                    && wanted(&library.to_string_lossy())
                    && seen_from(library, symbol) == Some(original)
            });
            let slots: Vec<_> = slots.collect();
            // SAFETY: each address is a slot of a loaded library that holds a pointer to this function.
            !slots.is_empty()
                && slots.iter().all(|(.., slot)| unsafe { self.pages.override_entry(*slot, hook) })
        }
    }

    pub const SEES_FORKS: bool = true;

    pub fn on_fork_in_child(handler: unsafe extern "C" fn()) {
        // SAFETY: Python never unloads an extension module, so the handler outlives the process.
        unsafe { libc::pthread_atfork(None, None, Some(handler)) };
    }

    /// `after` runs in the parent and in the child.
    pub fn around_fork(before: unsafe extern "C" fn(), after: unsafe extern "C" fn()) {
        // SAFETY: as in `on_fork_in_child`.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    }

    pub const MAPS_MEMORY: bool = true;

    fn mapped(address: *mut libc::c_void) -> Option<NonNull<u8>> {
        NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED)
    }

    /// New memory, which counts against the process's limits at once, and is only real once it is touched.
    pub fn map(length: usize) -> Option<NonNull<u8>> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: with no address given, no existing mapping is replaced.
        mapped(unsafe { libc::mmap(std::ptr::null_mut(), length, access, flags, -1, 0) })
    }

    /// Resizes a mapping, which may move. After a failure it is as it was.
    ///
    /// # Safety
    /// `start` and `length` must be a whole mapping of [`map`]'s, to which nothing points.
    pub unsafe fn remap(start: NonNull<u8>, length: usize, new_length: usize) -> Option<NonNull<u8>> {
        // SAFETY: passed on to the caller.
        mapped(unsafe { libc::mremap(start.as_ptr().cast(), length, new_length, libc::MREMAP_MAYMOVE) })
    }

    /// # Safety
    /// As for [`remap`].
    pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
        // SAFETY: passed on to the caller.
        unsafe { libc::munmap(start.as_ptr().cast(), length) };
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
    use std::ptr::NonNull;

    use crate::Unavailable;

    pub fn exported(_: &CStr) -> Option<usize> {
        None
    }

    pub fn find_definition(_: &CStr, _: &CStr, _: &'static str) -> Result<usize, Unavailable> {
        Err(Unavailable::System)
    }

    pub fn has_its_own_unwinder() -> bool {
        false
    }

    pub struct Imports;

    impl Imports {
        pub fn of(_: &[&'static CStr]) -> Self {
            Self
        }

        pub unsafe fn redirect(&mut self, _: &CStr, _: usize, _: usize, _: fn(&str) -> bool) -> bool {
            false
        }
    }

    pub const SEES_FORKS: bool = false;

    pub fn on_fork_in_child(_: unsafe extern "C" fn()) {}

    pub fn around_fork(_: unsafe extern "C" fn(), _: unsafe extern "C" fn()) {}

    pub const MAPS_MEMORY: bool = false;

    pub fn map(_: usize) -> Option<NonNull<u8>> {
        None
    }

    pub unsafe fn remap(_: NonNull<u8>, _: usize, _: usize) -> Option<NonNull<u8>> {
        None
    }

    pub unsafe fn unmap(_: NonNull<u8>, _: usize) {}

    pub fn thread_name() -> [u8; 16] {
        [0; 16]
    }
}
