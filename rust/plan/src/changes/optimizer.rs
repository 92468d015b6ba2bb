//! `optimizer=fused` and `optimizer=single`: the optimizer's scratch goes, or is made for one parameter at a time.

use memprof_format::{Category, Phase};

use crate::change::OptimizerKernel;
use crate::job::{Job, Variant};
use crate::step::{Edits, Event, Step, StepKind};

pub fn apply(job: &Job, variant: &mut Variant, kernel: OptimizerKernel) {
    let is_adam = job.setup.optimizers.iter().any(|optimizer| optimizer.name.contains("Adam"));
    for step in variant.of_kind(StepKind::Training) {
        let scratch = scratch(job, step);
        let mut edits = Edits::default();
        for (_, born, freed) in &scratch {
            edits.drop(*born);
            edits.drop(*freed);
        }
        if kernel == OptimizerKernel::Single {
            one_at_a_time(step, &scratch, is_adam, &mut edits);
        }
        edits.apply(step);
    }
}

/// Each block, with the indices of its two events.
fn scratch(job: &Job, step: &Step) -> Vec<(usize, usize, usize)> {
    let lives = step.lives();
    let is_its_own = |born: usize| {
        step.events[born].phase == Phase::Optimizer && job.sites.at(step.events[born].site).in_optimizer
    };
    let made = step.made(Category::Temporaries).filter(|(_, born)| is_its_own(*born));
    made.filter_map(|(block, born)| Some((block, born, lives[block].freed?))).collect()
}

/// A parameter's scratch lives until the next one's replaces it. Adam makes its own from a square root that is
/// as large.
fn one_at_a_time(step: &mut Step, scratch: &[(usize, usize, usize)], is_adam: bool, edits: &mut Edits) {
    for (position, (block, born, _)) in scratch.iter().enumerate() {
        let at = step.events[*born];
        let root = is_adam.then(|| step.add(step.blocks[*block]));
        let next_is_another_call =
            scratch.get(position + 1).is_none_or(|(_, next, _)| step.events[*next].site != at.site);
        let previous = position
            .checked_sub(1)
            .map(|before| scratch[before])
            .filter(|(_, born, _)| step.events[*born].site == at.site);
        let events = [
            (root, false),
            (Some(*block), false),
            (root, true),
            (previous.map(|(block, ..)| block), true),
            (next_is_another_call.then_some(*block), true),
        ];
        for (block, frees) in events {
            if let Some(block) = block {
                edits.insert(*born, Event { block, frees, ..at });
            }
        }
    }
}
