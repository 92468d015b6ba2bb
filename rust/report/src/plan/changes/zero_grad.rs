//! `zero-grad-first`: the last step's gradients are released before forward. Lightning does that after it.

use memprof_format::Phase;

use super::{Outcome, Price, accumulation, gradients};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Edits, Event, Step, StepKind};

const IN_LIGHTNING: &str = "# In the LightningModule. Lightning itself keeps the last step's gradients through forward.\ndef on_train_batch_start(self, batch, batch_idx):\n    self.zero_grad()";
const IN_A_LOOP: &str = "# Move this to before the forward pass\noptimizer.zero_grad()";

pub fn apply(job: &Job, variant: &mut Variant, all: &[Change]) -> Outcome {
    let step = job.training_step()?;
    if accumulation(job, all) > 1 {
        return Err("gradients must stay alive through forward while they are accumulated".to_owned());
    }
    if job.settings.bucket_view == Some(true) || all.contains(&Change::BucketView) {
        return Err("gradients that are views of DDP's buckets take no memory of their own".to_owned());
    }
    if step.is_first {
        return Err("only the first step was recorded, which finds no gradients".to_owned());
    }
    let lives = step.lives();
    let released: Vec<_> = step
        .blocks
        .iter()
        .zip(&lives)
        .filter(|(block, _)| gradients::is_old(block))
        .map(|(_, life)| life.freed)
        .collect();
    let last_backward = step.events.iter().rposition(|event| !event.frees && event.phase == Phase::Backward);
    // Gradients that outlast backward are added to, and releasing them would change what the job learns.
    if released.iter().any(|freed| freed.is_none_or(|freed| Some(freed) > last_backward)) {
        return Err(
            "the job keeps its gradients from one step to the next, to accumulate or to zero them".to_owned()
        );
    }
    if released.iter().all(|freed| *freed < Some(start_of_forward(step))) {
        return Err("gradients are released before forward already".to_owned());
    }
    for step in variant.of_kind(StepKind::Training) {
        let (start, mut edits) = (start_of_forward(step), Edits::default());
        for (index, event) in step.events.iter().enumerate().skip(start) {
            if gradients::is_old(&step.blocks[event.block]) {
                edits.drop(index);
                edits.insert(start, Event { phase: Phase::Forward, ..*event });
            }
        }
        edits.apply(step);
    }
    Ok(Price::new("", if job.is_lightning() { IN_LIGHTNING } else { IN_A_LOOP }))
}

pub fn start_of_forward(step: &Step) -> usize {
    step.events.iter().position(|event| !event.frees && event.phase == Phase::Forward).unwrap_or(0)
}
