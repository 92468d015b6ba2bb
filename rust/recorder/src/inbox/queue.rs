//! The tap's events that have yet to be booked.
//!
//! Between two events torch runs enough code to push ours, and our tables, out of the processor's
//! caches. So a hook only names its stack, and events are booked many at a time. Whatever
//! reads or changes the engine first books those that wait, so no reader sees the delay.

use memprof_format::Micros;
use memprof_tap::{CudaRequest, Event, ticks};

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
    request: CudaRequest,
    ticks: u64,
}

/// One instant by both clocks. An event only reads the cheap one, and gets its time from two of these.
#[derive(Clone, Copy, Default)]
struct Moment {
    ticks: u64,
    time: Micros,
}

impl Moment {
    fn now() -> Self {
        Self { ticks: ticks(), time: Micros::now() }
    }

    /// Turns ticks into times from this moment to `end`, which never go back.
    #[allow(clippy::cast_possible_truncation, reason = "the offset is at most the span")]
    fn times_until(self, end: Self) -> impl FnMut(u64) -> Micros {
        let span = (end.time.0 - self.time.0).max(0);
        let micros_a_tick = span as f64 / end.ticks.saturating_sub(self.ticks).max(1) as f64;
        let mut offset = 0;
        move |ticks| {
            offset = ((ticks.saturating_sub(self.ticks) as f64 * micros_a_tick) as i64).clamp(offset, span);
            Micros(self.time.0 + offset)
        }
    }
}

#[derive(Default)]
pub struct EventQueue {
    events: Vec<QueuedEvent>,
    /// When the first of them came.
    opened: Moment,
}

impl EventQueue {
    /// Returns whether the queue must be booked now.
    #[inline]
    pub fn push(&mut self, event: Event, stack: impl FnOnce() -> Caller) -> bool {
        let index = self.events.len();
        if index == 0 {
            self.opened = Moment::now();
        }
        // The entry is written first, so that the processor fetches its place while the stack is read.
        self.events.push(QueuedEvent {
            event,
            stack: Caller::default(),
            collection: Collection::running(),
            request: CudaRequest::latest(),
            ticks: ticks(),
        });
        self.events[index].stack = stack();
        // A failure is timed when it is booked, and its time says which rank failed first.
        self.events.len() >= MAX_QUEUED || matches!(event, Event::OutOfMemory { .. })
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (QueuedEvent, Stamp)> {
        let mut time_at = self.opened.times_until(Moment::now());
        self.events
            .drain(..)
            .map(move |each| (each, Stamp { time: time_at(each.ticks), request: each.request }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_become_times_that_stay_in_order_and_in_their_span() {
        let (start, end) =
            (Moment { ticks: 1000, time: Micros(50) }, Moment { ticks: 5000, time: Micros(1050) });
        let times = [900, 2000, 1990, 4000, u64::MAX].map(start.times_until(end));
        assert_eq!(times.map(|time| time.0), [50, 300, 300, 800, 1050]);
    }

    #[test]
    fn a_clock_that_was_set_back_gives_the_first_time() {
        let (start, end) =
            (Moment { ticks: 1000, time: Micros(50) }, Moment { ticks: 5000, time: Micros(10) });
        assert_eq!(start.times_until(end)(3000), Micros(50));
    }
}
