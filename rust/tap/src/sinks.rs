//! Hands each event to whoever is recording. Hooks cannot be removed, so this is their switch.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError, RwLock};

use crate::{Event, system};

/// Receives events on the thread that caused them, under the allocator's lock.
pub trait Sink: Send + Sync {
    fn event(&self, event: Event);
}

type Sinks = RwLock<Vec<Arc<dyn Sink>>>;

/// Null until the first subscription. A forked child goes back to null and leaks its parent's list,
/// whose locks another thread may have held at the fork.
static SINKS: AtomicPtr<Sinks> = AtomicPtr::new(ptr::null_mut());

fn sinks() -> Option<&'static Sinks> {
    // SAFETY: the pointer is null or comes from `Box::into_raw`, and is never freed once published.
    unsafe { SINKS.load(Ordering::Acquire).as_ref() }
}

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn forget_sinks() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    SINKS.store(ptr::null_mut(), Ordering::Release);
}

/// Differs in a forked child from what its parent saw once it had subscribed. Unlike the process's id,
/// it takes no system call.
pub fn forks() -> u32 {
    if system::SEES_FORKS { FORKS.load(Ordering::Relaxed) } else { std::process::id() }
}

/// Stops the events when dropped. After that, no hook is inside the sink.
pub struct Subscription(Arc<dyn Sink>);

pub fn subscribe(sink: Arc<dyn Sink>) -> Subscription {
    static AT_FORK: Once = Once::new();
    AT_FORK.call_once(|| system::on_fork_in_child(forget_sinks));
    if sinks().is_none() {
        // The loser of a race leaks one empty list.
        let new = Box::into_raw(Box::default());
        let _ = SINKS.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire);
    }
    if let Some(sinks) = sinks() {
        sinks.write().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(&sink));
    }
    Subscription(sink)
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(sinks) = sinks() {
            sinks.write().unwrap_or_else(PoisonError::into_inner).retain(|sink| !Arc::ptr_eq(sink, &self.0));
        }
    }
}

/// Returns once every hook that is inside a sink now has left it.
pub(crate) fn wait_for_hooks() {
    drop(sinks().map(RwLock::write));
}

/// The events of all threads while `action` runs. A self-check compares them with what it did.
pub fn observe<R>(action: impl FnOnce() -> R) -> (R, Vec<Event>) {
    #[derive(Default)]
    struct Log(Mutex<Vec<Event>>);
    impl Sink for Log {
        fn event(&self, event: Event) {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push(event);
        }
    }
    let log = Arc::new(Log::default());
    let subscription = subscribe(log.clone());
    let result = action();
    drop(subscription);
    (result, std::mem::take(&mut log.0.lock().unwrap_or_else(PoisonError::into_inner)))
}

#[inline]
pub(crate) fn dispatch(event: Event) {
    let Some(sinks) = sinks() else { return };
    for sink in sinks.read().unwrap_or_else(PoisonError::into_inner).iter() {
        // A panic must not unwind into torch. The sink learns of it from its poisoned lock.
        let _ = catch_unwind(AssertUnwindSafe(|| sink.event(event)));
    }
}
