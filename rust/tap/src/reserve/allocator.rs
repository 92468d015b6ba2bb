//! The extension's global allocator: the system's, and the pool for what that refuses.
//!
//! It also adds up the recorder's tables. Any thread may free one, and a report's blocks must not count. So a
//! large block has one more byte at its end, which says whether it was counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::pool;

/// Only blocks of this size are counted. They are too rare to contend for a counter.
const LARGE: usize = 64 << 10;

static TABLE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_COUNTING: Cell<bool> = const { Cell::new(false) };
}

/// What the recorder's tables take.
#[inline]
pub fn table_bytes() -> usize {
    TABLE_BYTES.load(Relaxed)
}

/// The large blocks that `work` allocates count as tables until they are freed.
#[inline]
pub fn counting_tables<R>(work: impl FnOnce() -> R) -> R {
    let outer = IS_COUNTING.replace(true);
    let result = work();
    IS_COUNTING.set(outer);
    result
}

pub struct WithReserve;

/// A layout that has no room for the flag is too large to be allocated.
#[inline]
fn with_flag(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size + usize::from(size >= LARGE), align).ok()
}

/// # Safety
/// `block` must be null, or live with the layout that [`with_flag`] gives for `size`.
#[inline]
unsafe fn count(block: *mut u8, size: usize) -> *mut u8 {
    if size >= LARGE && !block.is_null() {
        TABLE_BYTES.fetch_add(if IS_COUNTING.get() { size } else { 0 }, Relaxed);
        // SAFETY: the flag is the block's last byte.
        unsafe { block.add(size).write(IS_COUNTING.get().into()) };
    }
    block
}

/// # Safety
/// `block` must be live, and [`count`] must have seen it with this size.
#[inline]
unsafe fn uncount(block: *mut u8, size: usize) {
    // SAFETY: `count` wrote the flag.
    if size >= LARGE && unsafe { block.add(size).replace(0) } != 0 {
        TABLE_BYTES.fetch_sub(size, Relaxed);
    }
}

// SAFETY: each block comes from `System` or from the pool, and goes back to where it came from, with one layout.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = with_flag(layout.size(), layout.align()) else { return ptr::null_mut() };
        // SAFETY: the caller vouches that the layout has a size.
        unsafe {
            let block = System.alloc(whole);
            count(if block.is_null() { pool::take(whole) } else { block }, layout.size())
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let whole = with_flag(layout.size(), layout.align()).unwrap_or(layout);
        // SAFETY: the caller vouches that this allocator made the block with this layout.
        unsafe {
            uncount(block, layout.size());
            if pool::owns(block) { pool::give_back(block, whole) } else { System.dealloc(block, whole) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let (Some(old), Some(new)) =
            (with_flag(layout.size(), layout.align()), with_flag(size, layout.align()))
        else {
            return ptr::null_mut();
        };
        // SAFETY: the caller vouches for the block, its layout and the new size. If the system refuses,
        // it leaves the block as it was. Two live blocks do not overlap.
        unsafe {
            uncount(block, layout.size());
            let resized =
                if pool::owns(block) { ptr::null_mut() } else { System.realloc(block, old, new.size()) };
            if !resized.is_null() {
                return count(resized, size);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[global_allocator]
    static ALLOCATOR: WithReserve = WithReserve;

    #[test]
    fn only_tables_are_counted_wherever_they_are_freed() {
        let report = vec![0xff_u8; 8 * LARGE];
        let mut table = counting_tables(|| vec![0_u8; LARGE]);
        assert_eq!(table_bytes(), LARGE);
        counting_tables(|| {
            drop(report);
            table.reserve_exact(2 * LARGE);
        });
        assert_eq!(table_bytes(), 3 * LARGE);
        std::thread::spawn(|| drop(table)).join().unwrap();
        assert_eq!(table_bytes(), 0);
    }
}
