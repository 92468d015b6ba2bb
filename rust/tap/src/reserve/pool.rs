//! The address space that is set aside, and an allocator over it. Nothing here uses the global allocator.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use talc::{ErrOnOom, Span, Talc};

use crate::system;

/// A region that is in use cannot move, so growth then takes another. That needs a job which runs out
/// of memory, recovers, and then has more live tensors than ever.
const MAX_REGIONS: usize = 8;

struct Region {
    start: NonNull<u8>,
    length: usize,
    used: usize,
    /// `None` while nothing is allocated here.
    heap: Option<Talc<ErrOnOom>>,
}

impl Region {
    fn has(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.start.addr().get()) < self.length
    }

    fn free(&self) -> usize {
        self.length - self.used
    }
}

type Regions = [Option<Region>; MAX_REGIONS];

struct Pool(UnsafeCell<Regions>);

// SAFETY: it is only reached through `with_regions`, which holds `LOCKED`.
unsafe impl Sync for Pool {}

static POOL: Pool = Pool(UnsafeCell::new([const { None }; MAX_REGIONS]));
/// Not a `Mutex`, since the handlers of a fork take it in one function and release it in another.
static LOCKED: AtomicBool = AtomicBool::new(false);
// What can be read without the lock: the most that any one region has free, and what all have in use.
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

fn with_regions<R>(action: impl FnOnce(&mut Regions) -> R) -> R {
    lock();
    // SAFETY: the lock is held.
    let regions = unsafe { &mut *POOL.0.get() };
    let result = action(regions);
    FREE.store(regions.iter().flatten().map(Region::free).max().unwrap_or(0), Relaxed);
    USED.store(regions.iter().flatten().map(|region| region.used).sum(), Relaxed);
    unlock();
    result
}

#[inline]
pub fn free() -> usize {
    FREE.load(Relaxed)
}

/// Returns whether a region has `length` bytes free afterwards.
#[cold]
pub fn grow_to(length: usize) -> bool {
    static AT_FORK: Once = Once::new();
    AT_FORK.call_once(|| system::around_fork(lock, unlock));
    with_regions(|regions| {
        let unused = regions.iter_mut().flatten().filter(|region| region.used == 0);
        if let Some(region) = unused.max_by_key(|region| region.length) {
            let length = length.max(region.length);
            // SAFETY: this is the region's whole mapping, and nothing is allocated in it.
            let Some(start) = (unsafe { system::remap(region.start, region.length, length) }) else {
                return false;
            };
            (region.start, region.length) = (start, length);
            return true;
        }
        let Some(vacant) = regions.iter_mut().find(|region| region.is_none()) else { return false };
        *vacant = system::map(length).map(|start| Region { start, length, used: 0, heap: None });
        vacant.is_some()
    })
}

/// Null unless the block fits with `leave` bytes to spare.
///
/// # Safety
/// `layout` must have a size.
pub unsafe fn take(layout: Layout, leave: usize) -> *mut u8 {
    let take_from = |region: &mut Region| {
        let span = Span::from_base_size(region.start.as_ptr(), region.length);
        let mut heap = region.heap.take().or_else(|| {
            let mut heap = Talc::new(ErrOnOom);
            // SAFETY: the span is mapped, writable and unused, and stays put while it has a heap.
            unsafe { heap.claim(span) }.ok().map(|_| heap)
        })?;
        // SAFETY: the caller vouches for the size.
        let block = unsafe { heap.malloc(layout) }.ok();
        region.used += block.map_or(0, |_| layout.size());
        region.heap = (region.used > 0).then_some(heap);
        block
    };
    with_regions(|regions| {
        let roomy = regions.iter_mut().flatten().filter(|region| region.free() >= layout.size() + leave);
        roomy.into_iter().find_map(take_from).map_or(ptr::null_mut(), NonNull::as_ptr)
    })
}

/// Whether a live block came from [`take`].
#[inline]
pub fn owns(block: *mut u8) -> bool {
    USED.load(Relaxed) > 0 && with_regions(|regions| regions.iter().flatten().any(|region| region.has(block)))
}

/// # Safety
/// `block` must be live, and have come from [`take`] with this layout.
pub unsafe fn give_back(block: *mut u8, layout: Layout) {
    with_regions(|regions| {
        let Some(region) = regions.iter_mut().flatten().find(|region| region.has(block)) else { return };
        let (Some(mut heap), Some(block)) = (region.heap.take(), NonNull::new(block)) else { return };
        // SAFETY: the block lies in this region, so this heap made it.
        unsafe { heap.free(block, layout) };
        region.used -= layout.size();
        region.heap = (region.used > 0).then_some(heap);
    });
}
