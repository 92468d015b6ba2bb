//! `bucket-view`: each gradient is released once it is in DDP's bucket, and the parameter keeps a view of that.

use memprof_format::{Bytes, Category, Framework};

use super::{Outcome, Price, accumulation, gradients};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Block, Event};

pub const UNSYNCED: &str = "under accumulation, the batches that DDP does not sync keep gradients of their own \
                            beside the buckets";

pub fn apply(job: &Job, variant: &mut Variant, all: &[Change]) -> Outcome {
    let step = job.training_step()?;
    let buckets = step.blocks.iter().filter(|block| block.old && block.category == Category::Communication);
    let buckets: Vec<_> = buckets.copied().collect();
    match job.settings.bucket_view {
        Some(true) => return Err("the gradients are views of the buckets already".to_owned()),
        None if job.stage.framework != Framework::Script || buckets.is_empty() => {
            return Err("the job does not use DDP".to_owned());
        }
        _ if job.stage.framework == Framework::Transformers => {
            return Err("Hugging Face's Trainer has no argument for that".to_owned());
        }
        _ if accumulation(job, all) > 1 || job.settings.schedules_accumulation == Some(true) => {
            return Err(UNSYNCED.to_owned());
        }
        _ => {}
    }
    for step in &mut variant.steps {
        step.remove(|_, block| gradients::is_old(block));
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
    Ok(Price::default())
}
