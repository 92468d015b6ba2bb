//! `batch=N` and `eval-batch=N`: every size that follows the batch is scaled.

use memprof_format::Device;

use super::{Outcome, Price, accumulation, spelling};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Block, StepKind};

pub fn of_training(job: &Job, variant: &mut Variant, size: i64, all: &[Change]) -> Outcome {
    job.training_step()?;
    let recorded = resize(job, variant, StepKind::Training, job.settings.batch_size, size)?;
    let samples = [(recorded, accumulation(job, &[])), (size, accumulation(job, all))];
    let [before, after] = samples.map(|(size, batches)| size.saturating_mul(batches));
    let cost = match (before == after, job.runs("BatchNorm")) {
        _ if job.pairs_samples() => {
            format!(
                "another loss: it compares the samples of a batch with each other, {size} and not {recorded}"
            )
        }
        (false, _) => format!("other numerics: {after} samples in an optimizer's step, not {before}"),
        (true, true) => "smaller kernels, and BatchNorm sees fewer samples".to_owned(),
        (true, false) => "smaller kernels".to_owned(),
    };
    let estimate = is_rough(job);
    Ok(Price { estimate, ..Price::new(cost, spelling::batch(job, size, true)) })
}

pub fn of_evaluation(job: &Job, variant: &mut Variant, size: i64) -> Outcome {
    if variant.of_kind(StepKind::Evaluation).next().is_none() {
        return Err("no batch of evaluation was recorded in this stage".to_owned());
    }
    resize(job, variant, StepKind::Evaluation, job.settings.eval_batch_size, size)?;
    let estimate = is_rough(job);
    let cost = if job.pairs_samples() {
        "another validation loss, if it compares a batch's samples with each other"
    } else {
        ""
    };
    Ok(Price { estimate, ..Price::new(cost, spelling::batch(job, size, false)) })
}

/// The CPU's convolutions change their algorithm, and so their scratch, with the size of the batch.
fn is_rough(job: &Job) -> bool {
    job.device == Device::Cpu && (job.convolves || job.runs("Convolution")) || job.pairs_samples()
}

pub fn why_unknown(job: &Job) -> &'static str {
    if !job.stage.trains() {
        "this stage does not train"
    } else if job.stage.framework.is_a_plain_loop() {
        "a plain loop's batch is only known if each comes from a DataLoader"
    } else {
        "the batch has no tensor to count its samples by"
    }
}

/// Returns the recorded size.
fn resize(
    job: &Job,
    variant: &mut Variant,
    kind: StepKind,
    from: Option<i64>,
    to: i64,
) -> Result<i64, String> {
    let from = from.filter(|from| *from > 0).ok_or(why_unknown(job))?;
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
    Ok(from)
}
