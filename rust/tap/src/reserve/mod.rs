//! Keeps the extension's own allocations from failing, since Rust then aborts the process.
//!
//! Under `RLIMIT_AS` or `RLIMIT_DATA`, a job can take all the memory that there is, catch the error and
//! go on. So some address space is set aside beforehand, and serves the requests that the system refuses.
//! Until then it is not touched, and takes no real memory. Work stays within it in one of two ways:
//!
//! - Whoever holds a lock that a hook needs first asks [`is_sufficient`], and otherwise gives up. The reserve
//!   grows with our tables, so that it can pay for their next doubling. A hook that only leaves a message need
//!   not ask, since all that can wait take less than the floor.
//! - Work of unknown size, such as reading a recording, runs on a thread in [`PATIENT_THREADS`]. That
//!   only gets what the others can spare, and then waits until the job has released some memory.

pub(crate) mod cushions;
mod pool;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, ptr, thread};

use crate::system;

/// Only allocations of this size are counted. They are the tables, and are too rare to contend for a counter.
const LARGE: usize = 64 << 10;
/// What one hook or one flush may need in smaller allocations.
const FLOOR: usize = 8 << 20;
/// What the reserve is filled with beyond the need: for the patient threads, and so as to grow seldom.
const SPARE: usize = 24 << 20;
/// Enough for Python to search for holders, and for the thread that then makes the summary.
const ROOM: usize = 16 << 20;
/// A stack of 2 MiB, and as much again for what the C library allocates.
const THREAD: usize = 4 << 20;
const POLL_EVERY: Duration = Duration::from_millis(20);

const REPORT_THREAD: &str = "memprof-report";
/// They share no lock with the job, and the job can stop waiting for them.
const PATIENT_THREADS: [&str; 2] = [REPORT_THREAD, "memprof-disk"];

static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);
static WAITING_THREADS: AtomicUsize = AtomicUsize::new(0);
/// `ROOM` bytes that are only held in order to be given back. Null once they have been.
static BALLAST: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// What the extension's own tables take.
pub fn table_bytes() -> usize {
    LARGE_BYTES.load(Relaxed)
}

/// A table that doubles needs twice its size while the old one still exists.
fn need() -> usize {
    FLOOR + 2 * LARGE_BYTES.load(Relaxed)
}

/// Whether the reserve covers one more piece of bounded work. It is filled up if it must be and can be.
#[inline]
pub fn is_sufficient() -> bool {
    covers(0)
}

/// As [`is_sufficient`], for work that needs `extra` bytes more than that.
#[inline]
pub fn covers(extra: usize) -> bool {
    let need = need() + extra;
    !system::MAPS_MEMORY || pool::free() >= need || pool::grow_to(need + SPARE) || pool::grow_to(need)
}

/// Called as a recording begins. Returns whether there is memory enough for one.
pub fn set_aside() -> bool {
    if BALLAST.load(Relaxed).is_null()
        && let Some(ballast) = system::map(ROOM)
    {
        replace_ballast(ballast.as_ptr());
    }
    is_sufficient()
}

fn system_has(length: usize) -> bool {
    // SAFETY: the mapping has just been made, and nothing else knows of it.
    !system::MAPS_MEMORY || system::map(length).map(|probe| unsafe { system::unmap(probe, length) }).is_some()
}

/// Whether a thread may be started. The C library aborts the process if it cannot allocate a new
/// thread's thread-locals, and the reserve cannot serve those.
pub fn has_room_for_a_thread() -> bool {
    system_has(THREAD)
}

/// Gives up the ballast if memory is short, so that Python code can run. That works once in a recording,
/// and is meant for its end.
pub fn make_room() {
    if !system_has(ROOM) {
        replace_ballast(ptr::null_mut());
    }
}

fn replace_ballast(new: *mut u8) {
    if let Some(old) = ptr::NonNull::new(BALLAST.swap(new, Relaxed)) {
        // SAFETY: the swap made this the mapping's only owner, and nothing is stored in it.
        unsafe { system::unmap(old, ROOM) };
    }
}

/// Runs `work` on a patient thread. `None` if memory ran out before it was done.
pub fn if_memory_lasts<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> Option<R> {
    if !has_room_for_a_thread() {
        return None;
    }
    let (done, result) = mpsc::channel();
    let thread = thread::Builder::new().name(REPORT_THREAD.into()).spawn(move || drop(done.send(work())));
    let thread = thread.ok()?;
    loop {
        match result.recv_timeout(POLL_EVERY) {
            Ok(result) => return Some(result),
            Err(RecvTimeoutError::Timeout) if WAITING_THREADS.load(Relaxed) == 0 => {}
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => panic::resume_unwind(thread.join().err()?),
        }
    }
}

/// The system's allocator, with the reserve behind it. The extension makes it its global allocator.
pub struct WithReserve;

fn count(old_size: usize, new_size: usize) {
    if new_size >= LARGE {
        LARGE_BYTES.fetch_add(new_size, Relaxed);
    }
    if old_size >= LARGE {
        LARGE_BYTES.fetch_sub(old_size, Relaxed);
    }
}

/// For a request that the system has refused. `layout` must have a size.
#[cold]
unsafe fn fall_back(layout: Layout) -> *mut u8 {
    let name = system::thread_name();
    let is_patient = PATIENT_THREADS.iter().any(|patient| name.starts_with(patient.as_bytes()));
    // SAFETY: the layout has a size.
    let mut block = unsafe { pool::take(layout, if is_patient { FLOOR } else { 0 }) };
    while is_patient && block.is_null() {
        WAITING_THREADS.fetch_add(1, Relaxed);
        thread::sleep(POLL_EVERY);
        // SAFETY: the layout has a size.
        block = unsafe { System.alloc(layout) };
        WAITING_THREADS.fetch_sub(1, Relaxed);
    }
    block
}

// SAFETY: each block comes from `System` or from the pool, and goes back to where it came from.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        let block = unsafe {
            let block = System.alloc(layout);
            if block.is_null() { fall_back(layout) } else { block }
        };
        count(0, if block.is_null() { 0 } else { layout.size() });
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: the caller vouches that this allocator made the block with this layout.
        unsafe {
            if pool::owns(block) { pool::give_back(block, layout) } else { System.dealloc(block, layout) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block, its layout and the new size. If the system refuses,
        // it leaves the block as it was. Two live blocks do not overlap.
        unsafe {
            let resized =
                if pool::owns(block) { ptr::null_mut() } else { System.realloc(block, layout, size) };
            if !resized.is_null() {
                count(layout.size(), size);
                return resized;
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
