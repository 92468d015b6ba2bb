//! Where the job is, as far as its messages have been processed: its step and its phase.

use memprof_format::tables::ProgressRow;
use memprof_format::{Micros, Phase, Status, Step};

/// The step that rows belong to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub step: Step,
    /// Inside a fit, each validation batch is measured like a step of its own.
    pub validation_batch: Option<i64>,
}

/// A segment begins in the `setup` phase of step 0.
pub struct Timeline {
    position: Position,
    phase: Phase,
    finished_steps: i64,
    validation_batches: i64,
    /// Set once the segment has ended, with the error that ended it.
    outcome: Option<(Status, Option<String>)>,
}

impl Timeline {
    pub(crate) fn new() -> Self {
        Self {
            position: Position::default(),
            phase: Phase::Setup,
            finished_steps: 0,
            validation_batches: 0,
            outcome: None,
        }
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub(crate) fn enter(&mut self, phase: Phase) {
        self.phase = phase;
    }

    pub(crate) fn next_step(&mut self, position: Position, phase: Phase) {
        (self.position, self.phase) = (position, phase);
    }

    pub fn finish_batch(&mut self) {
        self.finished_steps += 1;
    }

    pub fn finish_validation_batch(&mut self) {
        self.validation_batches += 1;
    }

    pub(crate) fn end(&mut self, status: Status, error: Option<String>) {
        self.outcome = Some((status, error));
    }

    pub(crate) fn row(&self, dropped_rows: usize) -> ProgressRow {
        let (status, error) = self.outcome.clone().unwrap_or((Status::Unfinished, None));
        ProgressRow {
            time_us: Micros::now(),
            status,
            finished_steps: self.finished_steps,
            step: self.position.step,
            phase: self.phase,
            error,
            validation_batches: Some(self.validation_batches),
            dropped_rows: i64::try_from(dropped_rows).unwrap_or(i64::MAX),
        }
    }
}
