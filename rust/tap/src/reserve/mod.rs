//! Keeps the recorder's allocations from failing, since Rust then aborts the process.
//!
//! Under `RLIMIT_AS` or `RLIMIT_DATA`, a job can take all the memory that there is, catch the error and
//! go on. So some address space is set aside beforehand, and serves the requests that the system refuses.
//! Until then it is not touched, and takes no real memory. No allocation waits, so work must ask before it begins:
//!
//! - Work on the recorder's tables asks [`is_sufficient`], and otherwise gives up. The reserve grows with those
//!   tables, so that it can pay for their next doubling. A hook that only leaves a message need not ask, since all
//!   the messages that can wait take less than [`FLOOR`].
//! - Larger work of a known size, such as writing a trace, takes a [`Loan`] or is left out.
//! - Work of unknown size, such as a report, cannot be covered, and must not run in a process that has a limit.

mod allocator;
pub(crate) mod emergency_blocks;
mod pool;

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

pub use allocator::{WithReserve, counting_tables, table_bytes};

use crate::system;

/// What one hook or one flush may need, apart from the tables.
const FLOOR: usize = 8 << 20;
/// What the reserve holds beyond the need, so that it seldom grows, and a recording goes on while memory is full.
const SPARE: usize = 24 << 20;
/// Enough for Python to end a recording, so that the job sees its own error and no `MemoryError` of ours.
const ROOM_FOR_PYTHON: usize = 16 << 20;
/// A stack of 2 MiB, and as much again for what the C library allocates.
const THREAD: usize = 4 << 20;

static LENT: AtomicUsize = AtomicUsize::new(0);
/// [`ROOM_FOR_PYTHON`] bytes that are only held in order to be given back. Null once they have been.
static BALLAST: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// A table that doubles needs twice its size while the old one still exists.
fn need() -> usize {
    FLOOR + 2 * table_bytes()
}

/// Whether the reserve covers one more piece of work on the tables. It grows if it must and can.
#[inline]
pub fn is_sufficient() -> bool {
    pool::free() >= need() || grow()
}

#[cold]
fn grow() -> bool {
    let need = need() + LENT.load(Relaxed);
    !system::MAPS_MEMORY || pool::free() >= need || pool::resize(need + SPARE) || pool::resize(need)
}

/// Keeps the reserve larger until it is dropped.
pub struct Loan(usize);

/// `None` if the process has no room for `bytes` more.
pub fn lend(bytes: usize) -> Option<Loan> {
    LENT.fetch_add(bytes, Relaxed);
    Some(Loan(bytes)).filter(|_| grow())
}

impl Drop for Loan {
    fn drop(&mut self) {
        let enough = need() + LENT.fetch_sub(self.0, Relaxed) - self.0 + SPARE;
        if pool::free() > enough {
            pool::resize(enough);
        }
    }
}

/// Called as a recording begins. Returns whether there is memory enough for one.
pub fn set_aside() -> bool {
    if BALLAST.load(Relaxed).is_null()
        && let Some(ballast) = system::map(ROOM_FOR_PYTHON)
    {
        replace_ballast(ballast.as_ptr());
    }
    is_sufficient()
}

/// Gives up the ballast if memory is short. That works once in a recording, and is meant for its end.
pub fn make_room() {
    if !system_has(ROOM_FOR_PYTHON) {
        replace_ballast(ptr::null_mut());
    }
}

fn replace_ballast(new: *mut u8) {
    if let Some(old) = NonNull::new(BALLAST.swap(new, Relaxed)) {
        // SAFETY: the swap made this the mapping's only owner, and nothing is stored in it.
        unsafe { system::unmap(old, ROOM_FOR_PYTHON) };
    }
}

/// Whether a thread may be started. The C library aborts the process if it cannot allocate a new
/// thread's thread-locals, and the reserve cannot serve those.
pub fn has_room_for_a_thread() -> bool {
    system_has(THREAD)
}

fn system_has(length: usize) -> bool {
    // SAFETY: the mapping has just been made, and nothing else knows of it.
    !system::MAPS_MEMORY || system::map(length).map(|probe| unsafe { system::unmap(probe, length) }).is_some()
}
