//! The address space that is set aside, and an allocator over it. Nothing here uses the global allocator.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use talc::{ErrOnOom, Span, Talc};

use crate::system;

struct Pool {
    /// Null until the first [`resize`].
    start: *mut u8,
    length: usize,
    used: usize,
    /// `None` while nothing is allocated here.
    heap: Option<Talc<ErrOnOom>>,
}

struct Guarded(UnsafeCell<Pool>);

// SAFETY: it is only reached through `with_pool`, which holds `LOCKED`.
unsafe impl Sync for Guarded {}

static POOL: Guarded =
    Guarded(UnsafeCell::new(Pool { start: ptr::null_mut(), length: 0, used: 0, heap: None }));
/// Not a `Mutex`, since the handlers of a fork take it in one function and release it in another.
static LOCKED: AtomicBool = AtomicBool::new(false);
// These can be read without the lock.
static FREE: AtomicUsize = AtomicUsize::new(0);
static USED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn lock() {
    while LOCKED.swap(true, Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    LOCKED.store(false, Release);
}

fn with_pool<R>(action: impl FnOnce(&mut Pool) -> R) -> R {
    lock();
    // SAFETY: the lock is held.
    let pool = unsafe { &mut *POOL.0.get() };
    let result = action(pool);
    pool.heap.take_if(|_| pool.used == 0);
    FREE.store(pool.length - pool.used, Relaxed);
    USED.store(pool.used, Relaxed);
    unlock();
    result
}

#[inline]
pub fn free() -> usize {
    FREE.load(Relaxed)
}

/// Returns whether the pool now has this length. It may have to move for that, so it cannot while it is in use.
pub fn resize(length: usize) -> bool {
    static AT_FORK: Once = Once::new();
    AT_FORK.call_once(|| system::around_fork(lock, unlock));
    with_pool(|pool| {
        let start = match NonNull::new(pool.start) {
            None => system::map(length),
            // SAFETY: this is the whole mapping, and nothing is allocated in it.
            Some(start) if pool.used == 0 => unsafe { system::remap(start, pool.length, length) },
            Some(_) => None,
        };
        start.map(|start| (pool.start, pool.length) = (start.as_ptr(), length)).is_some()
    })
}

/// Null if the block does not fit.
///
/// # Safety
/// `layout` must have a size.
#[cold]
pub unsafe fn take(layout: Layout) -> *mut u8 {
    let block = with_pool(|pool| {
        if pool.heap.is_none() && !pool.start.is_null() {
            let heap = pool.heap.insert(Talc::new(ErrOnOom));
            // SAFETY: the span is mapped, writable and unused, and stays put while it has a heap.
            unsafe { heap.claim(Span::from_base_size(pool.start, pool.length)) }.ok()?;
        }
        // SAFETY: the caller vouches for the size.
        let block = unsafe { pool.heap.as_mut()?.malloc(layout) }.ok()?;
        pool.used += layout.size();
        Some(block)
    });
    block.map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// Whether a live block came from [`take`].
#[inline]
pub fn owns(block: *mut u8) -> bool {
    USED.load(Relaxed) > 0 && with_pool(|pool| block.addr().wrapping_sub(pool.start.addr()) < pool.length)
}

/// # Safety
/// `block` must be live, and have come from [`take`] with this layout.
pub unsafe fn give_back(block: *mut u8, layout: Layout) {
    with_pool(|pool| {
        if let Some((heap, block)) = pool.heap.as_mut().zip(NonNull::new(block)) {
            // SAFETY: this heap made the block.
            unsafe { heap.free(block, layout) };
            pool.used -= layout.size();
        }
    });
}
