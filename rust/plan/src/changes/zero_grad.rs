//! `zero-grad-first`: the last step's gradients are released before forward, and not after it.

use memprof_format::Phase;

use crate::job::{Job, Variant};
use crate::refusal::Refusal;
use crate::step::{Edits, Event, Step, StepKind};

pub fn apply(job: &Job, variant: &mut Variant) -> Result<(), Refusal> {
    let step = job.training_step()?;
    if step.is_first {
        return Err(Refusal::OnlyFirstStep);
    }
    let lives = step.lives();
    let released: Vec<_> = step
        .blocks
        .iter()
        .zip(&lives)
        .filter(|(block, _)| block.is_old_gradient())
        .map(|(_, life)| life.freed)
        .collect();
    let backward = step.events.iter().position(|event| !event.frees && event.phase == Phase::Backward);
    // Gradients that last into backward are added to, and releasing them would change what the job learns.
    if released.iter().any(|freed| freed.is_none_or(|freed| Some(freed) > backward)) {
        return Err(Refusal::KeepsGradients);
    }
    if released.iter().all(|freed| *freed < Some(start_of_forward(step))) {
        return Err(Refusal::AlreadyMade);
    }
    for step in variant.of_kind(StepKind::Training) {
        let (start, mut edits) = (start_of_forward(step), Edits::default());
        for (index, event) in step.events.iter().enumerate().skip(start) {
            if step.blocks[event.block].is_old_gradient() {
                edits.drop(index);
                edits.insert(start, Event { phase: Phase::Forward, ..*event });
            }
        }
        edits.apply(step);
    }
    Ok(())
}

pub fn start_of_forward(step: &Step) -> usize {
    step.events.iter().position(|event| !event.frees && event.phase == Phase::Forward).unwrap_or(0)
}
