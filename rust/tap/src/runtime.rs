//! The functions that stand in for the CUDA runtime's copies and waits.
//!
//! Each times the original and reports it if it succeeded. The only other CUDA calls made here are
//! queries that are legal while a graph is being captured, and that create no context.

use std::ffi::{CStr, c_int, c_void};
use std::time::Instant;

use crate::sinks::dispatch;
use crate::slot::Slot;
use crate::system::Imports;
use crate::{CopyDirection, Event, Unavailable};

type Pointer = *mut c_void;
type Copy = unsafe extern "C-unwind" fn(Pointer, Pointer, usize, c_int) -> c_int;
type CopyAsync = unsafe extern "C-unwind" fn(Pointer, Pointer, usize, c_int, Pointer) -> c_int;
type CopyPeerAsync = unsafe extern "C-unwind" fn(Pointer, c_int, Pointer, c_int, usize, Pointer) -> c_int;
type WaitFor = unsafe extern "C-unwind" fn(Pointer) -> c_int;
type WaitForAll = unsafe extern "C-unwind" fn() -> c_int;
type GetDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
type GetAttributes = unsafe extern "C" fn(*mut Attributes, Pointer) -> c_int;

const C10_CUDA: &CStr = c"libc10_cuda.so";

static COPY: Slot = Slot::new(C10_CUDA, c"cudaMemcpy", "cudaMemcpy");
static COPY_ASYNC: Slot = Slot::new(C10_CUDA, c"cudaMemcpyAsync", "cudaMemcpyAsync");
static COPY_PEER_ASYNC: Slot = Slot::new(C10_CUDA, c"cudaMemcpyPeerAsync", "cudaMemcpyPeerAsync");
static WAIT_FOR_STREAM: Slot = Slot::new(C10_CUDA, c"cudaStreamSynchronize", "cudaStreamSynchronize");
static WAIT_FOR_EVENT: Slot = Slot::new(C10_CUDA, c"cudaEventSynchronize", "cudaEventSynchronize");
static WAIT_FOR_DEVICE: Slot = Slot::new(C10_CUDA, c"cudaDeviceSynchronize", "cudaDeviceSynchronize");
static GET_DEVICE: Slot = Slot::new(C10_CUDA, c"cudaGetDevice", "cudaGetDevice");
static GET_ATTRIBUTES: Slot = Slot::new(C10_CUDA, c"cudaPointerGetAttributes", "cudaPointerGetAttributes");

pub static HOOKED: [&Slot; 6] =
    [&COPY, &COPY_ASYNC, &COPY_PEER_ASYNC, &WAIT_FOR_STREAM, &WAIT_FOR_EVENT, &WAIT_FOR_DEVICE];

pub fn install(imports: &mut Imports) -> Result<(), Unavailable> {
    GET_DEVICE.resolve()?;
    GET_ATTRIBUTES.resolve()?;
    // SAFETY: each hook has the signature that `cuda_runtime_api.h` gives its symbol.
    unsafe {
        COPY_ASYNC.patch(imports, copy_async as CopyAsync as usize)?;
        WAIT_FOR_STREAM.patch(imports, wait_for_stream as WaitFor as usize)?;
        // Not every build of torch imports these.
        let _ = COPY.patch(imports, copy as Copy as usize);
        let _ = COPY_PEER_ASYNC.patch(imports, copy_peer_async as CopyPeerAsync as usize);
        let _ = WAIT_FOR_EVENT.patch(imports, wait_for_event as WaitFor as usize);
        let _ = WAIT_FOR_DEVICE.patch(imports, wait_for_device as WaitForAll as usize);
    }
    Ok(())
}

/// `cudaPointerAttributes`, whose first field is the memory's type, with room for it to grow.
#[repr(C, align(8))]
struct Attributes([c_int; 64]);

fn is_on_device(pointer: Pointer) -> bool {
    let mut attributes = Attributes([0; 64]);
    // SAFETY: `install` resolved it. It takes any address, and writes less than `Attributes` holds.
    unsafe { GET_ATTRIBUTES.original::<GetAttributes>()(&raw mut attributes, pointer) };
    matches!(attributes.0[0], 2 | 3)
}

/// `kind` is a `cudaMemcpyKind`. `None` is a copy within the host.
fn direction(to: Pointer, from: Pointer, kind: c_int) -> Option<CopyDirection> {
    let inferred = || (is_on_device(from), is_on_device(to));
    match if kind == 4 { inferred() } else { (kind & 2 != 0, kind & 1 != 0) } {
        (false, false) => None,
        (false, true) => Some(CopyDirection::HostToDevice),
        (true, false) => Some(CopyDirection::DeviceToHost),
        (true, true) => Some(CopyDirection::DeviceToDevice),
    }
}

/// Runs `call`, and reports it as what `describe` says: a copy, a wait (`Some(None)`), or nothing.
fn timed(
    call: impl FnOnce() -> c_int,
    describe: impl FnOnce() -> Option<Option<(CopyDirection, usize)>>,
) -> c_int {
    let started = Instant::now();
    let status = call();
    let blocked = started.elapsed();
    if status == 0
        && let Some(copy) = describe()
    {
        let mut device = -1;
        // SAFETY: `install` resolved it, and it writes one integer.
        unsafe { GET_DEVICE.original::<GetDevice>()(&raw mut device) };
        if let Ok(device) = u8::try_from(device) {
            dispatch(Event::Transfer { device, copy, blocked });
        }
    }
    status
}

fn timed_copy(
    call: impl FnOnce() -> c_int,
    size: usize,
    direction: impl FnOnce() -> Option<CopyDirection>,
) -> c_int {
    timed(call, || direction().filter(|_| size > 0).map(|direction| Some((direction, size))))
}

fn timed_wait(call: impl FnOnce() -> c_int) -> c_int {
    timed(call, || Some(None))
}

unsafe extern "C-unwind" fn copy(to: Pointer, from: Pointer, size: usize, kind: c_int) -> c_int {
    // SAFETY: the hook was installed after its original was resolved, and passes its arguments on.
    let call = || unsafe { COPY.original::<Copy>()(to, from, size, kind) };
    timed_copy(call, size, || direction(to, from, kind))
}

unsafe extern "C-unwind" fn copy_async(
    to: Pointer,
    from: Pointer,
    size: usize,
    kind: c_int,
    stream: Pointer,
) -> c_int {
    // SAFETY: as in `copy`.
    let call = || unsafe { COPY_ASYNC.original::<CopyAsync>()(to, from, size, kind, stream) };
    timed_copy(call, size, || direction(to, from, kind))
}

unsafe extern "C-unwind" fn copy_peer_async(
    to: Pointer,
    to_device: c_int,
    from: Pointer,
    from_device: c_int,
    size: usize,
    stream: Pointer,
) -> c_int {
    // SAFETY: as in `copy`.
    let call = || unsafe {
        COPY_PEER_ASYNC.original::<CopyPeerAsync>()(to, to_device, from, from_device, size, stream)
    };
    timed_copy(call, size, || Some(CopyDirection::DeviceToDevice))
}

unsafe extern "C-unwind" fn wait_for_stream(stream: Pointer) -> c_int {
    // SAFETY: as in `copy`.
    timed_wait(|| unsafe { WAIT_FOR_STREAM.original::<WaitFor>()(stream) })
}

unsafe extern "C-unwind" fn wait_for_event(event: Pointer) -> c_int {
    // SAFETY: as in `copy`.
    timed_wait(|| unsafe { WAIT_FOR_EVENT.original::<WaitFor>()(event) })
}

unsafe extern "C-unwind" fn wait_for_device() -> c_int {
    // SAFETY: as in `copy`.
    timed_wait(|| unsafe { WAIT_FOR_DEVICE.original::<WaitForAll>()() })
}
