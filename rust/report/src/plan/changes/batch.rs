//! `batch=N` and `eval-batch=N`: every size that follows the batch is scaled.

use memprof_format::Device;

use super::{Outcome, Price, accumulation};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Block, StepKind};

pub fn of_training(job: &Job, variant: &mut Variant, size: i64, all: &[Change]) -> Outcome {
    job.training_step()?;
    let recorded = resize(job, variant, StepKind::Training, job.settings.batch_size, size)?;
    let samples = [(recorded, accumulation(job, &[])), (size, accumulation(job, all))];
    let [before, after] = samples.map(|(size, batches)| size.saturating_mul(batches));
    let differences = [
        (
            job.pairs_samples(),
            format!("the loss compares the samples of a batch with each other, {size} and not {recorded}"),
        ),
        (before != after, format!("{after} samples in an optimizer's step, not {before}")),
        (job.settings.batch_norm == Some(true), format!("BatchNorm sees {size} samples, not {recorded}")),
        (before == after, "a mean over each batch's tokens or targets weighs them differently".to_owned()),
        (
            before == after && job.settings.has_scheduler == Some(true),
            "a schedule whose length counts batches must be rescaled".to_owned(),
        ),
    ];
    let is_certain = differences[..3].iter().any(|(holds, _)| *holds);
    let differences: Vec<_> =
        differences.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect();
    let cost = match (size == recorded, is_certain) {
        (true, _) if before == after => String::new(),
        (_, true) => format!("learns something else: {}", differences.join(", and ")),
        (_, false) => format!("may learn something else: {}", differences.join(", and ")),
    };
    Ok(Price { estimate: is_rough(job), ..Price::new(cost) })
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
    Ok(Price { estimate, ..Price::new(cost) })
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
