//! `optimizer=fused` and `optimizer=single`: the optimizer's scratch goes, or is made for one parameter at a time.

use memprof_format::tables::OptimizerSettings;
use memprof_format::{Category, Device, Framework, Phase};

use super::{Outcome, Price};
use crate::plan::change::{Change, OptimizerKernel};
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Edits, Event, Step, StepKind};

const RECORD_AGAIN: &str = "Record the job again with this version";

pub fn apply(job: &Job, variant: &mut Variant, kernel: OptimizerKernel, all: &[Change]) -> Outcome {
    job.training_step()?;
    let optimizers = job.settings.optimizers.as_deref().filter(|all| !all.is_empty());
    let optimizers = optimizers.ok_or("the job's optimizer was not recorded")?;
    match kernel {
        OptimizerKernel::Fused => check_fused(job, optimizers, all)?,
        OptimizerKernel::Single => check_single(job, optimizers)?,
    }
    if job.settings.resumed == Some(true) {
        return Err(
            "the job resumes from a checkpoint, which brings back the optimizer's old arguments".to_owned()
        );
    }
    // Making the optimizer by hand would lose the Trainer's groups of weight decay, and its other arguments.
    let has_argument = kernel == OptimizerKernel::Fused && optimizers.iter().all(|each| each.name == "AdamW");
    match job.settings.own_optimizer {
        _ if job.stage.framework != Framework::Transformers => {}
        None => return Err(format!("it is not known who makes the optimizer. {RECORD_AGAIN}")),
        Some(false) if !has_argument => return Err("TrainingArguments has no `optim` for that".to_owned()),
        Some(_) => {}
    }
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
    let resuming = "resuming from a checkpoint that was saved without it";
    Ok(Price::new(match kernel {
        OptimizerKernel::Fused => format!("{resuming} undoes it, or fails"),
        OptimizerKernel::Single => format!("a slower optimizer step, and {resuming} undoes it"),
    }))
}

fn check_fused(job: &Job, optimizers: &[OptimizerSettings], all: &[Change]) -> Result<(), String> {
    let changed =
        all.iter().find_map(|change| if let Change::Precision(name) = change { Some(*name) } else { None });
    if optimizers.iter().all(|optimizer| optimizer.fused == Some(true)) {
        Err("the optimizer is fused already".to_owned())
    } else if let Some(optimizer) = optimizers.iter().find(|optimizer| !optimizer.can_fuse) {
        Err(format!("{} has no fused form for this job", optimizer.name))
    } else {
        check_fused_under(job, changed.or(job.settings.precision.as_deref()).unwrap_or_default())
    }
}

/// A fused optimizer unscales the gradients itself, inside its step. So under `16-mixed` all that runs before
/// that step sees them scaled, and under any mixed precision Lightning refuses to clip them.
pub fn check_fused_under(job: &Job, precision: &str) -> Result<(), String> {
    let (settings, scales) = (&job.settings, precision == "16-mixed");
    Err(match job.stage.framework {
        _ if !precision.ends_with("mixed") => return Ok(()),
        Framework::Lightning if settings.clips_gradients == Some(true) => {
            "Lightning cannot clip gradients for a fused optimizer under mixed precision".to_owned()
        }
        Framework::Lightning if settings.handles_gradients.is_none() => {
            format!("it is not known whether the job clips gradients itself. {RECORD_AGAIN}")
        }
        Framework::Lightning if scales && settings.handles_gradients == Some(true) => {
            "under 16-mixed, the job's own code before a fused optimizer's step would see scaled gradients"
                .to_owned()
        }
        Framework::Fabric if scales => {
            "under 16-mixed, Fabric cannot unscale or clip gradients for a fused optimizer".to_owned()
        }
        Framework::Transformers if scales => {
            "under fp16, the Trainer would not notice the steps that a fused optimizer skips, and would \
             advance the learning rate's schedule in them"
                .to_owned()
        }
        _ => return Ok(()),
    })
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
