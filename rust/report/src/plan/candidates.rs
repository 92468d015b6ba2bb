//! The changes that are tried when none is asked for.

use memprof_format::Device;

use super::change::{Change, OptimizerKernel};
use super::changes::{self, checkpoint::modules};
use super::job::Job;

/// With eight pieces the logits no longer decide the peak, and each piece still fills a GPU.
pub const CHUNK: Change = Change::Chunk(8);

pub fn expandable_segments() -> Change {
    Change::Allocator("expandable_segments:True".to_owned())
}

/// Those that cost next to nothing. Of two that exclude each other, the better comes first.
pub fn free(job: &Job) -> Vec<Change> {
    let mut changes = vec![
        Change::BucketView,
        Change::ZeroGradFirst,
        Change::Optimizer(OptimizerKernel::Fused),
        Change::Optimizer(OptimizerKernel::Single),
    ];
    changes.extend((job.device != Device::Cpu).then(expandable_segments));
    changes
}

/// The batch in that many parts, whose gradients are accumulated where the job allows that.
pub fn split_batch(job: &Job, parts: i64) -> Vec<Change> {
    let size = Change::Batch((job.settings.batch_size.unwrap_or(1) / parts).max(1));
    let both =
        vec![size.clone(), Change::Accumulate(job.settings.accumulation.unwrap_or(1).saturating_mul(parts))];
    if changes::apply(job, &both).is_ok() { both } else { vec![size] }
}

/// Each is one row of the table. The error is a change that has no candidate, with the reason.
pub fn all(job: &Job) -> Vec<Result<Vec<Change>, (&'static str, &'static str)>> {
    let mut all: Vec<_> = free(job)
        .into_iter()
        .chain([CHUNK, Change::Precision("bf16-mixed")])
        .map(|change| Ok(vec![change]))
        .collect();
    all.push(match job.settings.batch_size {
        Some(1) => Err(("batch=N", "the batch is one sample already")),
        None => Err(("batch=N", changes::batch::why_unknown(job))),
        Some(size) => Ok(split_batch(job, (2..8).find(|parts| size % parts == 0).unwrap_or(size.max(1)))),
    });
    all.extend(
        job.settings
            .eval_batch_size
            .filter(|size| *size > 1)
            .map(|size| Ok(vec![Change::EvalBatch(size / 2)])),
    );
    all.extend(
        (job.identity.world_size > 1).then(|| Ok(vec![Change::Shard(job.identity.world_size.into())])),
    );
    if let Ok(step) = job.training_step() {
        let layers = modules::as_changes(job, &modules::worthwhile(job, step));
        let why_none = if job.is_compiled() {
            "the model is compiled, and the compiler decides what it saves"
        } else if step.events.iter().any(|event| job.code.at(event.site).recomputed) {
            "the model's layers are checkpointed already"
        } else {
            "the model has no run of layers whose activations are worth recomputing"
        };
        all.push(if layers.is_empty() { Err(("checkpoint=PATTERN", why_none)) } else { Ok(layers) });
    }
    all
}
