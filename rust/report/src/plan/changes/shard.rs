//! `shard=N`, as an estimate: FSDP over N ranks, with each layer a unit of its own.
//!
//! A rank keeps its share of the weights, the gradients and the optimizer's state. It holds whole what is in no
//! layer, and the layers that are running or being fetched.

use std::collections::BTreeSet;

use memprof_format::{Bytes, Category, Device, Phase};

use super::checkpoint::modules;
use super::{Outcome, Price, gradients, literal};
use crate::plan::change::Change;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Block, Edits, Event, Step, StepKind};
use crate::words;

/// FSDP holds the layer that runs and the next, and in backward a flat copy of one's gradients.
const LAYERS_IN_FORWARD: i64 = 2;
const LAYERS_IN_BACKWARD: i64 = 4;

pub fn apply(job: &Job, variant: &mut Variant, ranks: i64, all: &[Change]) -> Outcome {
    let step = job.training_step()?;
    let layers = modules::worthwhile(job, step);
    let is_mixed = job.autocast || all.iter().any(|change| matches!(change, Change::Precision(_)));
    let trainable: Bytes =
        job.settings.optimizers.iter().flatten().map(|optimizer| optimizer.trainable_bytes).sum();
    let weights = |wanted: &dyn Fn(&str) -> bool| -> Bytes {
        let blocks = step.blocks.iter().filter(|block| block.old && block.category == Category::Parameters);
        blocks.filter(|block| wanted(job.module_of(step, block))).map(|block| block.bytes).sum()
    };
    let within = |module: &str, layer: &str| {
        module.strip_prefix(layer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let refusals = [
        (job.device == Device::Cpu, "FSDP needs GPUs"),
        (!job.is_lightning(), "only Lightning's FSDPStrategy is modelled"),
        (
            !["SingleDeviceStrategy", "DDPStrategy"].contains(&job.identity.strategy.as_str()),
            "the job has a strategy of its own already",
        ),
        (ranks % nodes(job) != 0, "that many ranks cannot be spread evenly over the job's nodes"),
        (layers.len() < 2, "the model has no layers to shard one by one"),
        (
            is_mixed,
            "there is no figure within 10% under mixed precision, for which FSDP casts the weights itself",
        ),
        (
            trainable * 2 < weights(&|_| true),
            "there is no figure within 10% for a model that is mostly frozen",
        ),
        (
            job.settings.clips_gradients == Some(true),
            "Lightning's FSDP does not clip gradients by their norm",
        ),
        (
            job.settings.bucket_view == Some(true) || all.contains(&Change::BucketView),
            "FSDP takes the place of DDP and its views",
        ),
    ];
    if let Some((_, reason)) = refusals.iter().find(|(holds, _)| *holds) {
        return Err((*reason).to_owned());
    }
    let largest =
        layers.iter().map(|layer| weights(&|module| within(module, layer))).max().unwrap_or_default();
    let in_a_layer = |module: &str| layers.iter().any(|layer| within(module, layer));
    let root = weights(&|module| !in_a_layer(module));
    for step in &mut variant.steps {
        step.remove(|_, block| block.category == Category::Communication);
        if step.kind != StepKind::Other {
            gather(step, root, largest);
        }
        keep_shares(job, step, ranks, &in_a_layer);
    }
    variant.keeps_layout = false;
    let world = i64::from(job.identity.world_size);
    let cost = if ranks == world {
        "more communication, and each rank's weights are only whole inside forward and backward".to_owned()
    } else {
        format!("learns something else: {ranks} GPUs each have this batch, not {world}")
    };
    Ok(Price { estimate: true, ..Price::new(cost) })
}

fn nodes(job: &Job) -> i64 {
    let on_this_node = job.identity.local_ranks.unwrap_or(job.identity.world_size);
    i64::from(job.identity.world_size / on_this_node.max(1)).max(1)
}

/// `devices` counts the GPUs of one node.
pub fn code(job: &Job, ranks: i64) -> String {
    let layers = job.training_step().map(|step| modules::worthwhile(job, step)).unwrap_or_default();
    let parents: BTreeSet<_> = layers
        .iter()
        .map(|layer| words::module(layer.rsplit_once('.').map_or("", |(parent, _)| parent)))
        .collect();
    let first = |parent: &String| {
        layers.iter().map(|layer| words::module(layer)).find(|layer| layer.starts_with(parent))
    };
    let classes: Vec<_> = parents
        .iter()
        .filter_map(first)
        .map(|layer| format!("type(model.get_submodule({}))", literal(&layer)))
        .collect();
    let is_as_recorded = ranks == i64::from(job.identity.world_size);
    let devices = if is_as_recorded { String::new() } else { format!("devices={}, ", ranks / nodes(job)) };
    format!(
        "from lightning.pytorch.strategies import FSDPStrategy\nlayers = {{{}}}\nTrainer(..., {devices}strategy=FSDPStrategy(auto_wrap_policy=layers))",
        classes.join(", ")
    )
}

/// Adds the whole weights that are held while the model runs.
fn gather(step: &mut Step, root: Bytes, layer: Bytes) {
    let mut edits = Edits::default();
    let held = [
        (Phase::Forward, LAYERS_IN_FORWARD),
        (Phase::Validation, LAYERS_IN_FORWARD),
        (Phase::Backward, LAYERS_IN_BACKWARD),
    ];
    for (phase, layers) in held {
        let mut made =
            (0..step.events.len()).filter(|at| !step.events[*at].frees && step.events[*at].phase == phase);
        if let Some((first, last)) = made.next().zip(made.next_back()) {
            let block =
                step.add(Block::new(step.events[first].site, Category::Temporaries, root + layer * layers));
            edits.insert(first, Event { block, ..step.events[first] });
            edits.free(step, block, last + 1);
        }
    }
    edits.apply(step);
}

fn keep_shares(job: &Job, step: &mut Step, ranks: i64, in_a_layer: &dyn Fn(&str) -> bool) {
    let share = |block: Block| Block { bytes: Bytes(block.bytes.0 / ranks), ..block };
    let end = step.events.iter().rposition(|event| event.phase == Phase::Backward).map_or(0, |last| last + 1);
    let mut edits = Edits::default();
    for (block, born) in step.made(Category::Gradients).collect::<Vec<_>>() {
        let whole = step.blocks[block];
        if in_a_layer(job.module_of(step, &whole)) {
            step.blocks[block] = share(whole);
            continue;
        }
        // These stay whole until backward ends, and are then copied into one flat tensor.
        let (flat, kept) = (step.add(whole), step.add(share(whole)));
        edits.insert(end, Event { block: flat, ..step.events[born] });
        edits.free(step, block, end);
        edits.insert(end, Event { block: kept, ..step.events[born] });
        edits.free(step, flat, end);
    }
    edits.apply(step);
    for block in &mut step.blocks {
        let is_state = matches!(block.category, Category::Parameters | Category::OptimizerState);
        if is_state || gradients::is_old(block) || job.code.at(block.site).in_optimizer {
            *block = share(*block);
        }
    }
}
