//! `bucket-view`: each gradient is released once it is in DDP's bucket, and the parameter keeps a view of that.

use memprof_format::{Bytes, Category};

use super::gradients;
use crate::change::Change;
use crate::job::{Job, Variant};
use crate::refusal::Refusal;
use crate::step::{Block, Event};

pub fn apply(job: &Job, variant: &mut Variant, all: &[Change]) -> Result<(), Refusal> {
    let step = job.training_step()?;
    let buckets = step.blocks.iter().filter(|block| block.old && block.category == Category::Communication);
    let buckets: Vec<_> = buckets.copied().collect();
    match job.setup.bucket_view {
        Some(true) => return Err(Refusal::AlreadyMade),
        None if buckets.is_empty() => return Err(Refusal::NoBuckets),
        _ if job.accumulates(all) => return Err(Refusal::UnsyncedGradients),
        _ => {}
    }
    for step in &mut variant.steps {
        step.remove(|_, block| block.is_old_gradient());
        gradients::release_when_complete(job, step);
        // DDP makes its buckets anew after the first step, while the views keep the first ones alive.
        if let Some((last, bucket)) =
            step.events.last().copied().zip(buckets.first()).filter(|_| step.is_first)
        {
            let bytes: Bytes = buckets.iter().map(|bucket| bucket.bytes).sum();
            let block = step.add(Block { old: false, bytes, ..*bucket });
            step.events.extend([false, true].map(|frees| Event { block, frees, ..last }));
        }
    }
    Ok(())
}
