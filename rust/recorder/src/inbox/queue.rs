//! The messages that have yet to be processed, in the order in which they came.

use memprof_format::Micros;
use memprof_tap::{AutogradKey, Event, NodeId, RunningNode, ThreadState, prefetch_for_writing, ticks};

use crate::Engine;

/// What the job wants done to the engine, and needs no answer to.
pub type Command = Box<dyn FnOnce(&mut Engine) + Send>;

pub enum Message {
    Event { event: Event, stack: Option<NodeId>, thread: ThreadState, ticks: u64 },
    NodeMade { key: AutogradKey, stack: Option<NodeId>, inside: Option<RunningNode>, records_graphs: bool },
    Command(Command),
}

/// One instant by both clocks. An event only reads the cheap one, and gets its time from two of these.
#[derive(Clone, Copy, Default)]
struct Moment {
    ticks: u64,
    time: Micros,
}

impl Moment {
    #[cold]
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
pub struct Queue {
    messages: Vec<Message>,
    /// When the first of them came.
    opened: Moment,
}

impl Queue {
    /// The message is made in its place, which is quicker than copying it there.
    #[inline]
    pub fn push(&mut self, message: impl FnOnce() -> Message) {
        const CACHE_LINE: usize = 64;
        if self.messages.is_empty() {
            self.opened = Moment::now();
        }
        self.messages.extend(std::iter::once_with(message));
        // Another core may have read this place last. Unlocking would wait for it, and the job's own work need not.
        let later = self.messages.as_ptr_range().end.wrapping_add(1).cast::<u8>();
        for offset in (0..size_of::<Message>()).step_by(CACHE_LINE) {
            prefetch_for_writing(later.wrapping_add(offset));
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Leaves the queue empty.
    pub fn apply_to(&mut self, engine: &mut Engine) {
        if self.is_empty() {
            return;
        }
        let mut time_at = self.opened.times_until(Moment::now());
        for message in self.messages.drain(..) {
            match message {
                Message::Command(command) => command(engine),
                Message::Event { event, stack, thread, ticks } => {
                    engine.event(event, stack, &thread, time_at(ticks));
                }
                Message::NodeMade { key, stack, inside, records_graphs } => {
                    let (caller, phase) =
                        (engine.sites().caller_in(stack, inside), engine.timeline().phase());
                    engine.sites().node_made(key, caller, phase, records_graphs);
                }
            }
        }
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
