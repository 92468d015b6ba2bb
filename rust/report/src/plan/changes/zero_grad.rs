//! `zero-grad-first`: the last step's gradients are released before forward. Lightning does that after it.

use memprof_format::Phase;

use super::{Outcome, Price, accumulation, gradients};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Edits, Event, Step, StepKind};

pub fn apply(job: &Job, variant: &mut Variant, all: &[Change]) -> Outcome {
    let step = job.training_step()?;
    if accumulation(job, all) > 1 || job.settings.schedules_accumulation == Some(true) {
        return Err("gradients must stay alive through forward while they are accumulated".to_owned());
    }
    if job.settings.bucket_view == Some(true) || all.contains(&Change::BucketView) {
        return Err("gradients that are views of DDP's buckets take no memory of their own".to_owned());
    }
    if job.settings.uses_old_gradients == Some(true) {
        return Err("the job reads the last step's gradients during forward, or has a zero_grad of its own"
            .to_owned());
    }
    if job.settings.optimizers.iter().flatten().count() > 1 {
        return Err(
            "the job has several optimizers, and one's backward may reach another's gradients".to_owned()
        );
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
    let backward = step.events.iter().position(|event| !event.frees && event.phase == Phase::Backward);
    // Gradients that last into backward are added to, and releasing them would change what the job learns.
    if released.iter().any(|freed| freed.is_none_or(|freed| Some(freed) > backward)) {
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
    Ok(Price::default())
}

pub fn start_of_forward(step: &Step) -> usize {
    step.events.iter().position(|event| !event.frees && event.phase == Phase::Forward).unwrap_or(0)
}
