//! `optimizer=fused` and `optimizer=single`: the optimizer's scratch goes, or is made for one parameter at a time.

use memprof_format::tables::OptimizerSettings;
use memprof_format::{Category, Device, Phase};

use super::{Outcome, Price, spelling};
use crate::plan::change::{Change, OptimizerKernel};
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Edits, Event, Step, StepKind};

pub fn apply(job: &Job, variant: &mut Variant, kernel: OptimizerKernel, all: &[Change]) -> Outcome {
    job.training_step()?;
    let optimizers = job.settings.optimizers.as_deref().filter(|all| !all.is_empty());
    let optimizers = optimizers.ok_or("the job's optimizer was not recorded")?;
    let argument = match kernel {
        OptimizerKernel::Fused => check_fused(job, optimizers, all).map(|()| "fused=True")?,
        OptimizerKernel::Single => check_single(job, optimizers).map(|()| "foreach=False")?,
    };
    let is_adam = optimizers.iter().any(|optimizer| optimizer.name.contains("Adam"));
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
    let mut calls: Vec<_> =
        optimizers.iter().map(|optimizer| spelling::optimizer(job, &optimizer.name, argument)).collect();
    calls.dedup();
    Ok(Price::new(
        if kernel == OptimizerKernel::Single { "a slower optimizer step" } else { "" },
        calls.join("\n"),
    ))
}

fn check_fused(job: &Job, optimizers: &[OptimizerSettings], all: &[Change]) -> Result<(), String> {
    let precision =
        all.iter().find_map(|change| if let Change::Precision(name) = change { Some(*name) } else { None });
    let is_mixed = precision.map_or(job.settings.mixed_precision, |name| name.ends_with("mixed"));
    if optimizers.iter().all(|optimizer| optimizer.fused == Some(true)) {
        Err("the optimizer is fused already".to_owned())
    } else if let Some(optimizer) = optimizers.iter().find(|optimizer| !optimizer.can_fuse) {
        Err(format!("{} has no fused form for this job", optimizer.name))
    } else if is_mixed && job.settings.clips_gradients == Some(true) {
        Err("Lightning cannot clip gradients for a fused optimizer under mixed precision".to_owned())
    } else if optimizers.iter().any(|optimizer| optimizer.foreach == Some(true)) {
        Err("the optimizer is given foreach=True, which torch does not take together with fused=True"
            .to_owned())
    } else {
        Ok(())
    }
}

fn check_single(job: &Job, optimizers: &[OptimizerSettings]) -> Result<(), String> {
    let is_single = |optimizer: &OptimizerSettings| !optimizer.foreach.unwrap_or(job.device != Device::Cpu);
    // Only torch's own classes with both forms have a known number of moments.
    if let Some(optimizer) = optimizers.iter().find(|optimizer| optimizer.moments.is_none()) {
        Err(format!("what {} does with foreach=False is not known", optimizer.name))
    } else if optimizers.iter().any(|optimizer| optimizer.fused == Some(true)) {
        Err("the optimizer is fused, which needs no scratch".to_owned())
    } else if optimizers.iter().all(is_single) {
        Err("the optimizer takes one parameter at a time already".to_owned())
    } else {
        Ok(())
    }
}

/// Each block, with the indices of its two events.
fn scratch(job: &Job, step: &Step) -> Vec<(usize, usize, usize)> {
    let lives = step.lives();
    let is_its_own = |born: usize| {
        step.events[born].phase == Phase::Optimizer && job.code.at(step.events[born].site).in_optimizer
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
