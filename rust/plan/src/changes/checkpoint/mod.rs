//! `checkpoint=PATTERN`: a module's call keeps its input in place of all that it saves, and runs again when
//! backward reaches it.

pub mod modules;
pub mod region;

use memprof_format::{Bytes, Phase};
use region::{Region, Rewrite};

use crate::change::Change;
use crate::job::{Job, Variant};
use crate::refusal::Refusal;
use crate::step::{Event, Step, StepKind};

pub fn apply(job: &Job, variant: &mut Variant, patterns: &[Change]) -> Result<(), Refusal> {
    let modules = modules::matching(job, patterns)?;
    let mut share = 0.0;
    for step in variant.of_kind(StepKind::Training) {
        let mut rewrite = Rewrite::new(step);
        let regions = Region::of_calls(job, step, &rewrite.lives, &modules);
        share = share_of_forward(step, &regions);
        rewrite.keep_shared_inputs(job, step, &regions);
        for region in &regions {
            rewrite.checkpoint(job, step, region);
        }
        rewrite.finish(step);
    }
    variant.cost.checkpointed = share;
    if share > 0.0 { Ok(()) } else { Err(Refusal::SavesNothing) }
}

/// The regions' share of what forward allocates for the batch. It stands for their share of the work.
pub fn share_of_forward(step: &Step, regions: &[Region]) -> f64 {
    let made = |events: &[Event]| -> Bytes {
        let made = events.iter().filter(|event| !event.frees && event.phase == Phase::Forward);
        made.map(|event| step.blocks[event.block].scaling).sum()
    };
    let again: Bytes = regions.iter().map(|region| made(&step.events[region.forward.clone()])).sum();
    again.0 as f64 / made(&step.events).0.max(1) as f64
}
