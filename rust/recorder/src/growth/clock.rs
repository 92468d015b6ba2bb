//! Counts the batches and epochs that growth is measured against.

use memprof_format::{Bytes, Step};

use crate::sites::GrowthSite;

/// How far one loop has come.
#[derive(Clone, Copy, Default)]
pub struct LoopCount {
    pub batches: i64,
    pub epochs: i64,
}

/// Validation inside a fit has a count of its own. Training and validation take turns, and a leak in
/// either has not stopped just because the other is running.
#[derive(Clone, Copy, Default)]
pub struct GrowthClock {
    pub(super) step: Step,
    /// Of the stage's own batches, and of validation inside a fit.
    loops: [LoopCount; 2],
    last_batch_size: [Bytes; 2],
    /// The batch was larger than the one before, which explains a larger block.
    pub(super) batch_grew: bool,
    /// An epoch or a validation has ended since the sites were last looked at.
    pub(super) epoch_ended: bool,
}

impl GrowthClock {
    pub fn end_batch(&mut self, step: Step, validating: bool, size: Bytes) {
        let which = usize::from(validating);
        self.step = step;
        self.loops[which].batches += 1;
        self.batch_grew = size > std::mem::replace(&mut self.last_batch_size[which], size);
    }

    pub fn end_epoch(&mut self, validating: bool) {
        self.loops[usize::from(validating)].epochs += 1;
        self.epoch_ended = true;
    }

    /// Every device's sites have been looked at.
    pub fn looked(&mut self) {
        (self.epoch_ended, self.batch_grew) = (false, false);
    }

    pub fn batches(&self) -> i64 {
        self.loops[0].batches + self.loops[1].batches
    }

    /// False in a stage that only validates, whose own batches those are.
    pub(super) fn counts_validation(&self, site: GrowthSite) -> bool {
        site.in_validation && self.loops[1].batches > 0
    }

    pub(super) fn of(&self, site: GrowthSite) -> LoopCount {
        self.loops[usize::from(self.counts_validation(site))]
    }
}
