//! Leaves torch the memory to say that it has run out.
//!
//! Its error takes a few small allocations, and if one fails while the error is passed to Python, torch
//! aborts. With the tap on, the C library is far more often left without small free blocks than with it off.
//! So when C++'s `new` fails, one of a few small blocks is released, and it tries again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::slot::Slot;

type Handler = Option<extern "C" fn()>;
type GetHandler = unsafe extern "C" fn() -> Handler;
type SetHandler = unsafe extern "C" fn(Handler) -> Handler;

const C10: &CStr = c"libc10.so";
static GET_HANDLER: Slot = Slot::new(C10, c"_ZSt15get_new_handlerv", "std::get_new_handler");
static SET_HANDLER: Slot = Slot::new(C10, c"_ZSt15set_new_handlerPFvvE", "std::set_new_handler");

/// Several times what an error takes. There are many, since the job's own tensors may get some.
const BLOCK: Layout = Layout::new::<[u8; 16 << 10]>();
static BLOCKS: [AtomicPtr<u8>; 32] = [const { AtomicPtr::new(ptr::null_mut()) }; 32];

/// It does nothing while there is a handler: the process's own, or ours, which has blocks left.
pub fn set_aside() {
    if GET_HANDLER.resolve().and_then(|()| SET_HANDLER.resolve()).is_err() {
        return;
    }
    // SAFETY: both have been resolved, and have the signatures of the C++ standard. The layout has a size.
    unsafe {
        if GET_HANDLER.original::<GetHandler>()().is_some() {
            return;
        }
        for block in BLOCKS.iter().filter(|block| block.load(Relaxed).is_null()) {
            block.store(System.alloc(BLOCK), Relaxed);
        }
        SET_HANDLER.original::<SetHandler>()(Some(release_one));
    }
}

/// `new` calls it until it succeeds or there is no handler, and then throws as ever.
extern "C" fn release_one() {
    let mut blocks = BLOCKS.iter().map(|block| block.swap(ptr::null_mut(), Relaxed));
    // SAFETY: the swap made this the block's only owner. `set_aside` resolved the function before it set the handler.
    unsafe {
        match blocks.find(|block| !block.is_null()) {
            Some(block) => System.dealloc(block, BLOCK),
            None => _ = SET_HANDLER.original::<SetHandler>()(None),
        }
    }
}
