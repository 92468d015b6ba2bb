//! `accumulate=N`: a batch finds the gradients of the one before, and adds its own to them.

use memprof_format::{Category, Phase};

use super::{Outcome, Price, bucket_view, gradients, zero_grad};
use crate::plan::change::Change;
use crate::plan::job::{Job, Turn, Variant};
use crate::plan::step::{Block, StepKind};

pub fn apply(job: &Job, variant: &mut Variant, batches: i64, all: &[Change]) -> Outcome {
    let (step, recorded) = (job.training_step()?, job.settings.accumulation.unwrap_or(1));
    if job.settings.manual_optimization == Some(true) {
        return Err("Lightning does not accumulate gradients under manual optimization".to_owned());
    }
    if job.stage.framework.is_a_plain_loop() && job.settings.optimizers.iter().flatten().count() > 1 {
        return Err("the loop has several optimizers, and may step them in any order".to_owned());
    }
    if job.settings.schedules_accumulation == Some(true) {
        return Err("a GradientAccumulationScheduler sets the accumulation".to_owned());
    }
    if job.settings.accumulation == Some(batches) {
        return Err("that is what the job does already".to_owned());
    }
    if batches == 1 {
        return Err("record the job without accumulation to see that".to_owned());
    }
    if job.is_lightning() && recorded == 1 && job.settings.bucket_view == Some(true) {
        return Err(format!("{}, and the recording has none of those", bucket_view::UNSYNCED));
    }
    // Lightning releases them as backward begins. A release at any other time is the job's own.
    let is_kept_for_backward = step
        .events
        .iter()
        .skip(zero_grad::start_of_forward(step))
        .any(|event| event.phase == Phase::Backward && gradients::is_old(&step.blocks[event.block]));
    let has_own = step.made(Category::Gradients).next().is_some();
    // `MemoryChanges` releases them earlier, and only in the batches in which Lightning would.
    let is_ours = step.events.iter().any(|event| job.code.at(event.site).releases_early);
    if job.is_lightning() && recorded == 1 && has_own && !step.is_first && !is_kept_for_backward && !is_ours {
        return Err(
            "the job releases its gradients itself in every batch, which would undo the accumulation"
                .to_owned(),
        );
    }
    if recorded == 1 {
        add_later_batches(job, variant);
    }
    let has_batch = all.iter().any(|change| matches!(change, Change::Batch(_)));
    let cost = if has_batch {
        String::new()
    } else {
        format!("learns something else: {batches} batches in an optimizer's step, not {recorded}")
    };
    Ok(Price::new(cost))
}

/// Each step becomes two batches. The first is as it was, without the optimizer. All later ones are alike.
fn add_later_batches(job: &Job, variant: &mut Variant) {
    let mut later = vec![None; variant.steps.len()];
    for (index, later) in later.iter_mut().enumerate() {
        let step = &mut variant.steps[index];
        if step.kind != StepKind::Training || step.is_first || step.made(Category::Gradients).next().is_none()
        {
            continue;
        }
        let mut last = step.clone();
        last.remove(|_, block| gradients::is_old(block));
        for gradient in gradients::release_when_complete(job, &mut last) {
            last.add(Block { old: true, ..gradient });
        }
        let end = step.events.iter().position(|event| event.phase == Phase::Optimizer);
        step.events.truncate(end.unwrap_or(usize::MAX));
        *later = Some(variant.steps.len());
        variant.steps.push(last);
    }
    let both = |turn: &Turn| [Some(*turn), later[turn.step].map(|step| Turn { step, ..*turn })];
    variant.order = variant.order.iter().flat_map(both).flatten().collect();
}
