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
    /// For each loop: an epoch or a validation has ended since the look after its last batch. What one epoch
    /// gathered may only be dropped as the next begins, with the other loop's batches in between.
    epoch_ended: [bool; 2],
    /// The loop whose batch has ended since the last look.
    just_ran: Option<usize>,
    /// A plain loop has left its last step's turn. What the rest of that turn kept would otherwise have been
    /// seen after the next step, and so counts as that one's.
    turn_ended: bool,
    /// No batch will follow.
    pub(super) is_over: bool,
}

impl GrowthClock {
    pub fn end_batch(&mut self, step: Step, validating: bool, size: Bytes) {
        let which = usize::from(validating);
        (self.step, self.just_ran) = (step, Some(which));
        self.loops[which].batches += 1;
        self.turn_ended &= validating;
        self.batch_grew = size > std::mem::replace(&mut self.last_batch_size[which], size);
    }

    pub fn end_epoch(&mut self, validating: bool) {
        self.loops[usize::from(validating)].epochs += 1;
        self.epoch_ended = [true; 2];
    }

    pub fn end_turn(&mut self) {
        self.turn_ended = true;
    }

    pub fn end_loop(&mut self) {
        self.is_over = true;
    }

    /// Every device's sites have been looked at.
    pub fn looked(&mut self) {
        self.batch_grew = false;
        if let Some(which) = self.just_ran.take() {
            self.epoch_ended[which] = false;
        }
    }

    pub fn batches(&self) -> i64 {
        self.loops[0].batches + self.loops[1].batches
    }

    /// False in a stage that only validates, whose own batches those are.
    pub(super) fn counts_validation(&self, site: GrowthSite) -> bool {
        site.in_validation && self.loops[1].batches > 0
    }

    pub(super) fn epoch_has_ended(&self, site: GrowthSite) -> bool {
        self.epoch_ended[usize::from(self.counts_validation(site))]
    }

    pub(super) fn of(&self, site: GrowthSite) -> LoopCount {
        if self.counts_validation(site) {
            return self.loops[1];
        }
        LoopCount { batches: self.loops[0].batches + i64::from(self.turn_ended), ..self.loops[0] }
    }
}
