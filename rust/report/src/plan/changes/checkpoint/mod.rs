//! `checkpoint=PATTERN`: a module's call keeps its input in place of all that it saves, and runs again when
//! backward reaches it.

pub mod modules;
pub mod region;

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Bytes, Phase};
use region::{Region, Rewrite};

use super::{Outcome, Price, literal};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Step, StepKind};

const NO_CACHE: &str = "\n# A cache of keys and values would be filled twice
for module in MODEL.modules():
    if hasattr(module, \"config\"):
        module.config.use_cache = False";

pub fn apply(job: &Job, variant: &mut Variant, patterns: &[Change]) -> Outcome {
    job.training_step()?;
    let modules = modules::matching(job, patterns)?;
    let (mut recomputed, mut fills_cache) = (0.0, false);
    for step in variant.of_kind(StepKind::Training) {
        let mut rewrite = Rewrite::new(step);
        let regions = Region::of_calls(job, step, &rewrite.lives, &modules);
        let events = regions.iter().flat_map(|region| &step.events[region.forward.clone()]);
        fills_cache |= events.into_iter().any(|event| job.code.at(event.site).fills_cache);
        let all = made_in_forward(step, 0..step.events.len());
        let again: Bytes = regions.iter().map(|region| made_in_forward(step, region.forward.clone())).sum();
        recomputed = again.0 as f64 / all.0.max(1) as f64;
        for region in &regions {
            rewrite.checkpoint(job, step, region);
        }
        rewrite.finish(step);
    }
    if recomputed == 0.0 {
        return Err("those modules save nothing for backward".to_owned());
    }
    let twice = if job.runs("BatchNorm") { ", and BatchNorm updates its statistics twice" } else { "" };
    let cost = format!("runs about {:.0}% of forward again{twice}", (recomputed * 100.0).max(1.0));
    Ok(Price { recomputed, ..Price::new(cost, code(job, &modules, fills_cache)) })
}

/// What the events allocate in forward for the batch. It stands for their share of the work.
pub fn made_in_forward(step: &Step, events: std::ops::Range<usize>) -> Bytes {
    let made = step.events[events].iter().filter(|event| !event.frees && event.phase == Phase::Forward);
    made.map(|event| step.blocks[event.block].scaling).sum()
}

fn code(job: &Job, modules: &[Arc<str>], fills_cache: bool) -> String {
    let (place, model) = if job.is_lightning() {
        ("At the end of the LightningModule's __init__", "self")
    } else {
        ("Once the model is made", "model")
    };
    let mut groups = BTreeMap::<&str, Vec<&str>>::new();
    for module in modules {
        let path = job.path_in_its_model(module);
        let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
        groups.entry(parent).or_default().push(name);
    }
    let mut lines = vec![
        format!("# {place}"),
        "from functools import partial".to_owned(),
        "from torch.utils.checkpoint import checkpoint".to_owned(),
    ];
    for (parent, mut names) in groups {
        names.sort_by_key(|name| (name.len(), *name));
        let owner = if parent.is_empty() {
            model.to_owned()
        } else {
            format!("{model}.get_submodule({})", literal(parent))
        };
        let counted = names.iter().enumerate().all(|(index, name)| *name == index.to_string());
        let names = match names.len() {
            count if counted && count > 2 => format!("map(str, range({count}))"),
            _ => format!("[{}]", names.iter().map(|name| literal(name)).collect::<Vec<_>>().join(", ")),
        };
        lines.push(format!("for name in {names}:\n    layer = {owner}.get_submodule(name)"));
        lines.push("    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)".to_owned());
    }
    lines.join("\n") + &if fills_cache { NO_CACHE.replace("MODEL", model) } else { String::new() }
}
