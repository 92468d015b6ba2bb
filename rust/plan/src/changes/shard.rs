//! `shard=N`, as an estimate: FSDP over N ranks, with each layer a unit of its own.
//!
//! A rank keeps its share of the weights, the gradients and the optimizer's state. It holds whole what is in no
//! layer, and the layers that are running or being fetched.

use memprof_format::{Bytes, Category, Phase};

use super::checkpoint::modules;
use crate::change::Change;
use crate::job::{Job, Variant};
use crate::refusal::Refusal;
use crate::step::{Block, Edits, Event, Step, StepKind};

/// FSDP holds the layer that runs and the next, and in backward a flat copy of one's gradients.
const LAYERS_IN_FORWARD: i64 = 2;
const LAYERS_IN_BACKWARD: i64 = 4;

pub fn apply(job: &Job, variant: &mut Variant, ranks: i64, all: &[Change]) -> Result<(), Refusal> {
    let step = job.training_step()?;
    let layers = modules::worthwhile(job);
    let is_mixed = job.autocast || all.iter().any(|change| matches!(change, Change::Precision(_)));
    let trainable: Bytes = job.setup.optimizers.iter().map(|optimizer| optimizer.trainable_bytes).sum();
    let weights = |wanted: &dyn Fn(&str) -> bool| -> Bytes {
        let blocks = step.blocks.iter().filter(|block| block.old && block.category == Category::Parameters);
        blocks.filter(|block| wanted(job.module_of(step, block))).map(|block| block.bytes).sum()
    };
    let within = |module: &str, layer: &str| {
        module.strip_prefix(layer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let refusals = [
        (layers.len() < 2, Refusal::NoLayers),
        (is_mixed, Refusal::UsesAutocast),
        (trainable * 2 < weights(&|_| true), Refusal::MostlyFrozen),
        (job.setup.clips_gradients, Refusal::ClipsGradients),
        (job.setup.bucket_view == Some(true) || all.contains(&Change::BucketView), Refusal::BucketViews),
    ];
    if let Some((_, refusal)) = refusals.into_iter().find(|(holds, _)| *holds) {
        return Err(refusal);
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
    (variant.keeps_layout, variant.estimate) = (false, true);
    Ok(())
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
        if is_state || block.is_old_gradient() || job.sites.at(block.site).in_optimizer {
            *block = share(*block);
        }
    }
}
