//! Takes in the tap's events.
//!
//! Between two events torch runs enough code to push ours, and our tables, out of the processor's
//! caches. So a hook only names its stack, and events are booked a few hundred at a time. Whatever
//! reads or changes the engine first books those that wait, so nobody can tell.

use memprof_format::tables::DeviceRow;
use memprof_format::{Device, Source};
use memprof_tap::{Allocator, Event, NodeId};

use super::Engine;
use crate::tapped::Collection;

const MAX_WAITING: usize = 512;

/// An event, with what only its own thread could say at the time.
pub(super) struct Waiting {
    event: Event,
    stack: Option<NodeId>,
    collection: Option<Collection>,
}

impl Engine {
    #[inline]
    pub(crate) fn event(&mut self, event: Event) {
        if self.awaits_forward && !matches!(event, Event::Free { .. }) {
            self.notice_forward();
        }
        // Written first, so that the cache fetches its place while the stack is being read.
        let index = self.waiting.len();
        self.waiting.push(Waiting { event, stack: None, collection: Collection::running() });
        self.waiting[index].stack = self.sites.stack(self.phase);
        // The time of a failure says which rank failed first.
        if self.waiting.len() >= MAX_WAITING || matches!(event, Event::OutOfMemory { .. }) {
            self.catch_up();
        }
    }

    pub(crate) fn catch_up(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        for each in &waiting {
            self.book(each);
        }
        waiting.clear();
        self.waiting = waiting;
    }

    fn book(&mut self, &Waiting { event, stack, collection }: &Waiting) {
        let (step, phase) = (self.position.step, self.phase);
        match event {
            Event::Allocate { allocator, address, size, totals } => {
                let Some(index) = self.tapped_index(allocator) else { return };
                let site = self.sites.of(stack, phase, &mut self.outbox);
                self.meters[index].allocate(step, address, size.into(), site, totals);
            }
            Event::OutOfMemory { allocator, size, totals } => {
                self.inquiry.failures += 1;
                let Some(index) = self.tapped_index(allocator) else { return };
                let site = self.sites.of(stack, phase, &mut self.outbox);
                self.meters[index].fail(step, size.into(), site, totals);
            }
            Event::Free { allocator, address, totals } => {
                let Some(index) = self.tapped_index(allocator) else { return };
                let site = || self.sites.of(stack, phase, &mut self.outbox);
                self.meters[index].free(phase, address, site, collection, totals);
            }
            Event::Transfer { device, copy, blocked } => {
                let Some(transfers) = &mut self.transfers else { return };
                let site = self.sites.of(stack, phase, &mut self.outbox);
                transfers.add(Device::Cuda(device), site.id, copy, blocked);
            }
        }
    }

    /// A GPU can be used before anyone has declared it, and its first block must not be missed.
    pub(super) fn tapped_index(&mut self, allocator: Allocator) -> Option<usize> {
        let device = match allocator {
            Allocator::Cpu => Device::Cpu,
            Allocator::Cuda(index) => Device::Cuda(index),
        };
        if self.tap_cuda && device != Device::Cpu && self.index_of(device).is_none() {
            self.declare(DeviceRow { device, source: Source::Tap, reason: None, uuid: None });
        }
        self.index_of(device).filter(|index| self.meters[*index].blocks().is_some())
    }
}
