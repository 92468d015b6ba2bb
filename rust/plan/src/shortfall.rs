//! What can be said of a job that ran out of memory before it showed a whole step.

use memprof_format::{Bytes, Category};

use crate::change::Change;
use crate::changes;
use crate::job::Job;
use crate::program::Program;
use crate::step::StepKind;

/// A recording to plan from should have this many times fewer samples than the batch that failed. It has to
/// fit, and it is not known how much of the step was still to come.
const SMALLER_RUN: i64 = 4;

#[derive(Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// The job has whole steps, but the one that failed ran other code.
    OtherCode,
    /// The weights, their gradients and the optimizer's state come to this, which is over the limit.
    StateTooLarge(Bytes),
    OutsideAnyBatch,
    /// The batch is one sample, or unknown.
    NoSmallerBatch,
    /// A run with the `smaller` batch should fit, and the batch that `failed` can be planned from it.
    RecordSmaller {
        failed: Change,
        smaller: i64,
    },
}

/// The weights, the gradients and the optimizer's state, which no batch changes.
fn model_state(job: &Job) -> Bytes {
    let Some(step) = job.recorded.steps.last() else { return Bytes::ZERO };
    let is_weight = |category| matches!(category, Category::Parameters | Category::Buffers);
    let weights: Bytes =
        step.blocks.iter().filter(|block| is_weight(block.category)).map(|block| block.bytes).sum();
    // Of several optimizers, one's gradients may be gone before the next one's are made.
    match &job.setup.optimizers[..] {
        [optimizer] if !job.setup.may_be_sharded => {
            weights + optimizer.trainable_bytes * (i64::from(optimizer.moments.unwrap_or(0)) + 1)
        }
        _ => weights,
    }
}

/// `cap` is the limit that the job ran into.
pub fn of(job: &Job, cap: Option<Bytes>) -> Shortfall {
    if job.failure.is_some_and(|failure| failure.has_whole_steps) {
        return Shortfall::OtherCode;
    }
    let state = model_state(job);
    if cap.is_some_and(|cap| state > cap) {
        return Shortfall::StateTooLarge(state);
    }
    let (size, change): (_, fn(i64) -> Change) = match job.failure.map(|failure| failure.kind) {
        Some(StepKind::Evaluation) => (job.setup.eval_batch_size, Change::EvalBatch),
        Some(StepKind::Training) => (job.setup.batch_size, Change::Batch),
        _ => return Shortfall::OutsideAnyBatch,
    };
    let Some(size) = size.filter(|size| *size > 1) else { return Shortfall::NoSmallerBatch };
    let may_fit = |size: &i64| {
        let peak =
            changes::apply(job, &[change(*size)]).map(|variant| Program::new(job, &variant).add_up().peak);
        *size == 1 || peak.is_ok_and(|peak| cap.is_none_or(|cap| peak <= cap))
    };
    let smaller =
        std::iter::successors(Some(size), |size| Some((size / 2).max(1))).find(may_fit).unwrap_or(1);
    Shortfall::RecordSmaller { failed: change(size), smaller: (smaller / SMALLER_RUN).max(1) }
}
