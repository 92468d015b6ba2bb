//! `checkpoint=PATTERN`: a module's call keeps its input in place of all that it saves, and runs again when
//! backward reaches it.

pub mod modules;
pub mod region;

use memprof_format::{Bytes, Framework, Phase};
use region::{Region, Rewrite};

use super::{Outcome, Price};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Step, StepKind};
use crate::words;

pub fn apply(job: &Job, variant: &mut Variant, patterns: &[Change]) -> Outcome {
    job.training_step()?;
    let modules = modules::matching(job, patterns)?;
    let mut recomputed = 0.0;
    for step in variant.of_kind(StepKind::Training) {
        let mut rewrite = Rewrite::new(step);
        let regions = Region::of_calls(job, step, &rewrite.lives, &modules);
        let all = made_in_forward(step, 0..step.events.len());
        let again: Bytes = regions.iter().map(|region| made_in_forward(step, region.forward.clone())).sum();
        recomputed = again.0 as f64 / all.0.max(1) as f64;
        rewrite.keep_shared_inputs(job, step, &regions);
        for region in &regions {
            rewrite.checkpoint(job, step, region);
        }
        rewrite.finish(step);
    }
    if recomputed == 0.0 {
        return Err("those modules save nothing for backward".to_owned());
    }
    let cost = format!("runs about {:.0}% of forward again", (recomputed * 100.0).max(1.0));
    Ok(Price { recomputed, ..Price::new(cost) })
}

/// What the events allocate in forward for the batch. It stands for their share of the work.
pub fn made_in_forward(step: &Step, events: std::ops::Range<usize>) -> Bytes {
    let made = step.events[events].iter().filter(|event| !event.frees && event.phase == Phase::Forward);
    made.map(|event| step.blocks[event.block].scaling).sum()
}

/// A comment that names the model's own switch, where the changes checkpoint all the layers that it would.
///
/// Those switches update a batch norm's statistics twice, so they only do the same for a model that has none.
pub fn own_switch(job: &Job, changes: &[Change]) -> Option<String> {
    let checkpoints = changes.iter().any(|change| matches!(change, Change::Checkpoint(_)));
    if !checkpoints || job.settings.batch_norm != Some(false) {
        return None;
    }
    let chosen = modules::matching(job, changes).ok()?;
    let layers = modules::worthwhile(job, job.training_step().ok()?);
    let switch = job.settings.checkpoint_switches.iter().flatten().find(|switch| {
        let owner = &switch[..switch.rfind('.').map_or(0, |dot| dot + 1)];
        let is_numbered = |layer: &str| layer.ends_with(|last: char| last.is_ascii_digit());
        let mut inside =
            layers.iter().filter(|layer| layer.starts_with(owner) && is_numbered(layer)).peekable();
        inside.peek().is_some()
            && inside.all(|layer| chosen.contains(layer))
            && chosen.iter().all(|module| module.starts_with(owner))
    })?;
    let call = if job.stage.framework == Framework::Transformers && switch == "gradient_checkpointing_enable"
    {
        "TrainingArguments(..., gradient_checkpointing=True)".to_owned()
    } else {
        format!("model.{}()", words::clean(&words::module(job.path_in_its_model(switch))))
    };
    Some(format!("# The model also has a switch of its own that checkpoints its layers: {call}"))
}
