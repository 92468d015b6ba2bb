//! The tap's events that have yet to be booked.
//!
//! Between two events torch runs enough code to push ours, and our tables, out of the processor's
//! caches. So a hook only names its stack, and events are booked many at a time. Whatever
//! reads or changes the engine first books those that wait, so no reader sees the delay.

use memprof_tap::Event;

use crate::growth::Collection;
use crate::sites::Caller;
use crate::tapped::Stamp;

/// A job that waits for its GPU in every step is least far ahead of it early in forward. This many let a
/// forward like GPT-2's end before any is booked.
const MAX_QUEUED: usize = 2048;

/// An event, with what only its own thread could say at the time.
#[derive(Clone, Copy)]
pub struct QueuedEvent {
    pub event: Event,
    pub stack: Caller,
    pub collection: Option<Collection>,
    pub stamp: Stamp,
}

#[derive(Default)]
pub struct EventQueue(Vec<QueuedEvent>);

impl EventQueue {
    /// Returns whether the queue must be booked now.
    #[inline]
    pub fn push(&mut self, event: Event, stack: impl FnOnce() -> Caller) -> bool {
        // The entry is written first, so that the processor fetches its place while the stack is read.
        let index = self.0.len();
        self.0.push(QueuedEvent {
            event,
            stack: Caller::default(),
            collection: Collection::running(),
            stamp: Stamp::now(),
        });
        self.0[index].stack = stack();
        // A failure is timed when it is booked, and its time says which rank failed first.
        self.0.len() >= MAX_QUEUED || matches!(event, Event::OutOfMemory { .. })
    }

    pub fn drain(&mut self) -> impl Iterator<Item = QueuedEvent> {
        self.0.drain(..)
    }
}
