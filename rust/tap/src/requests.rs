//! The stream and the size that a thread last asked torch's CUDA allocator for.
//!
//! The allocator's report of a block has neither. But just before each allocation it converts the current
//! stream to CUDA's handle, and then looks up how to round the request, both through its own import table.
//! That order is not promised by torch, so `tests/gpu/test_trace_events.py` holds it against torch's own history.

use std::cell::Cell;
use std::ffi::{CStr, c_void};

use crate::slot::Slot;
use crate::system::Imports;

const C10_CUDA: &CStr = c"libc10_cuda.so";
const ROUNDING_NAME: &str = "roundup_power2_divisions";

static STREAM: Slot = Slot::new(C10_CUDA, c"_ZNK3c104cuda10CUDAStream6streamEv", "CUDAStream::stream");
/// Newer versions of torch have moved the function to another class.
static ROUNDING: Slot = Slot::new(
    C10_CUDA,
    c"_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig24roundup_power2_divisionsEm",
    ROUNDING_NAME,
);
static OLD_ROUNDING: Slot = Slot::new(
    C10_CUDA,
    c"_ZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig24roundup_power2_divisionsEm",
    ROUNDING_NAME,
);

type Stream = unsafe extern "C-unwind" fn(*const c_void) -> usize;
type Rounding = unsafe extern "C-unwind" fn(usize) -> usize;

/// What is known of a request. Each part is `None` if its function cannot be tapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CudaRequest {
    /// A `cudaStream_t`, which is 0 for the default stream.
    pub stream: Option<usize>,
    /// Before rounding. torch does not look up a request below 512 bytes, so that has `None` too.
    pub size: Option<usize>,
}

thread_local! {
    static LAST_STREAM: Cell<Option<usize>> = const { Cell::new(None) };
    /// From a request's rounding to its answer. In between, making a new segment converts streams again.
    static OPEN: Cell<Option<CudaRequest>> = const { Cell::new(None) };
}

impl CudaRequest {
    /// Inside the event of a CUDA allocation or failure, this is its request.
    #[inline]
    pub fn latest() -> Self {
        OPEN.get().unwrap_or(Self { stream: LAST_STREAM.get(), size: None })
    }
}

/// The thread's request has been met or refused, and that has been reported.
pub fn close() {
    OPEN.set(None);
}

fn open(size: usize) {
    OPEN.set(Some(CudaRequest { stream: LAST_STREAM.get(), size: Some(size) }));
}

pub static HOOKED: [&Slot; 3] = [&STREAM, &ROUNDING, &OLD_ROUNDING];

/// Without these hooks, a trace only lacks its streams and its requested sizes.
pub fn install(imports: &mut Imports) {
    let is_allocator = |library: &str| library.contains("libc10_cuda");
    // SAFETY: each hook has the signature that its symbol's mangled name spells, with `this` first for
    // the method. Both functions return one register.
    unsafe {
        let _ = STREAM.patch_in(imports, stream as Stream as usize, is_allocator);
        let _ = ROUNDING.patch_in(imports, rounding as Rounding as usize, is_allocator);
        let _ = OLD_ROUNDING.patch_in(imports, old_rounding as Rounding as usize, is_allocator);
    }
}

unsafe extern "C-unwind" fn stream(this: *const c_void) -> usize {
    // SAFETY: `patch_in` stored the address of the function that has this signature.
    let handle = unsafe { STREAM.original::<Stream>()(this) };
    LAST_STREAM.set(Some(handle));
    handle
}

unsafe extern "C-unwind" fn rounding(size: usize) -> usize {
    open(size);
    // SAFETY: as in `stream`.
    unsafe { ROUNDING.original::<Rounding>()(size) }
}

unsafe extern "C-unwind" fn old_rounding(size: usize) -> usize {
    open(size);
    // SAFETY: as in `stream`.
    unsafe { OLD_ROUNDING.original::<Rounding>()(size) }
}
