//! `batch=N` and `eval-batch=N`: every size that follows the batch is scaled.

use memprof_format::Device;

use crate::job::{Job, Variant};
use crate::refusal::Refusal;
use crate::step::{Block, StepKind};

pub fn of_training(job: &Job, variant: &mut Variant, size: i64) -> Result<(), Refusal> {
    resize(job, variant, StepKind::Training, job.setup.batch_size, size)
}

pub fn of_evaluation(job: &Job, variant: &mut Variant, size: i64) -> Result<(), Refusal> {
    variant.of_kind(StepKind::Evaluation).next().ok_or(Refusal::NoEvaluation)?;
    resize(job, variant, StepKind::Evaluation, job.setup.eval_batch_size, size)
}

/// The CPU's convolutions change their algorithm, and so their scratch, with the size of the batch.
fn is_rough(job: &Job) -> bool {
    let has_node =
        || job.training_step().is_ok_and(|step| job.has_site(step, |site| site.runs("Convolution")));
    job.setup.device == Device::Cpu && (job.convolves || has_node()) || job.pairs_samples()
}

fn resize(
    job: &Job,
    variant: &mut Variant,
    kind: StepKind,
    from: Option<i64>,
    to: i64,
) -> Result<(), Refusal> {
    let from = from.filter(|from| *from > 0).ok_or(Refusal::UnknownBatch)?;
    for block in variant.of_kind(kind).flat_map(|step| &mut step.blocks) {
        *block = block.resized(from, to);
        if block.holds_pairs {
            *block = block.resized(from, to);
        }
    }
    let others = variant.steps.iter_mut().filter(|step| step.kind != kind).flat_map(|step| &mut step.blocks);
    for block in others.filter(|block| block.follows_other_kind) {
        block.bytes = Block { scaling: block.bytes, ..*block }.resized(from, to).bytes;
    }
    variant.estimate |= is_rough(job);
    Ok(())
}
