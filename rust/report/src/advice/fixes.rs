//! What would lower a live set, going by what most of it is. It is all that a recording without traces can say,
//! so it names nothing that could be illegal or harmful for some job. `planned` replaces it where it can.

use memprof_format::{Bytes, Category, Device, Framework, Phase};

use crate::evidence::{DeviceEvidence, bytes_in};
use crate::model::Ratio;
use crate::words;

/// Backward begins with all that its forward has saved, so a training forward never peaks far above it. One
/// that peaks above this, relative to every backward, may be evaluation that records a graph for nothing.
const FORWARD_WITHOUT_BACKWARD: Ratio = Ratio::new(5, 4);
/// A model that trains less than this share of its weights is as good as frozen.
const WORTH_FREEZING: Ratio = Ratio::new(1, 10);
/// A prediction for a batch of more than this many times the recorded one rests on a small part of it.
const FAR_FROM_RECORDED: i64 = 16;

pub const NONE_NEEDED: &str = "Nothing needs to change.";

pub fn for_the_optimizer(evidence: &DeviceEvidence<'_>) -> String {
    // Where the optimizers are known, the planner has tried that.
    let may_be_foreach = evidence.device != Device::Cpu && evidence.settings.optimizers.is_none();
    let hint = if may_be_foreach { " torch's own need little with foreach=False." } else { "" };
    format!("Use an optimizer that needs less scratch.{hint}")
}

pub fn for_model_state(evidence: &DeviceEvidence<'_>) -> String {
    let most = |category| evidence.peaks.iter().map(|peak| bytes_in(&peak.blocks, &[category])).max();
    let [weights, gradients, state] = [Category::Parameters, Category::Gradients, Category::OptimizerState]
        .map(|each| most(each).unwrap_or_default());
    // A job that failed early has made neither its gradients nor its optimizer's state.
    let optimizers = evidence.settings.optimizers.iter().flatten();
    let trainable =
        optimizers.clone().map(|optimizer| optimizer.trainable_bytes).sum::<Bytes>().max(gradients);
    let has_state = state > Bytes::ZERO || optimizers.clone().any(|optimizer| optimizer.moments > Some(0));
    let is_trained = trainable >= WORTH_FREEZING.of(weights);
    let remedies = [
        (evidence.stage.framework == Framework::Script, "release any model that you have finished with"),
        (is_trained, "freeze some layers"),
        (is_trained && has_state, "use an optimizer with less state"),
        (!is_trained, "keep frozen weights in half precision or quantized"),
    ];
    let remedies: Vec<_> =
        remedies.iter().filter(|(applies, _)| *applies).map(|(_, remedy)| *remedy).collect();
    words::capitalized(&format!("{}, or shard the model over several GPUs.", remedies.join(", ")))
}

/// For a step that needs `bytes` in `phase`.
pub fn for_the_step(evidence: &DeviceEvidence<'_>, phase: Phase, bytes: Bytes) -> String {
    match may_be_evaluation(evidence, phase, bytes) {
        Some(backward) => format!(
            "No backward pass has needed more than {backward}. If this is evaluation, run it under torch.no_grad(). \
             Otherwise give it a smaller batch."
        ),
        None => "Use a smaller batch, or smaller inputs.".to_owned(),
    }
}

/// A plain loop's evaluation is in the forward phase unless it was told apart. If this may be evaluation with
/// gradients on, the result is the highest peak of backward.
pub fn may_be_evaluation(evidence: &DeviceEvidence<'_>, phase: Phase, bytes: Bytes) -> Option<Bytes> {
    let backward = evidence.highest(|peak| peak.phase == Phase::Backward)?.bytes;
    let in_a_loop = evidence.stage.trains() && evidence.stage.framework == Framework::Script;
    let has_gradients_on = phase == Phase::Forward || evidence.unused_graphs.any_in(phase);
    (in_a_loop && has_gradients_on && bytes > FORWARD_WITHOUT_BACKWARD.of(backward))
        .then_some(backward)
}

pub fn headroom(
    largest: i64,
    batch: i64,
    (limit, device): (Bytes, Device),
    (per_sample, phase, fixed): (Bytes, Phase, Bytes),
) -> String {
    let is_far = largest > batch.saturating_mul(FAR_FROM_RECORDED);
    let doubt =
        if is_far { " That is far from what was recorded, so confirm it with a larger batch." } else { "" };
    format!(
        "A training batch of up to {} should fit in the {limit} that {device} can give, against {batch} now. Each \
         sample adds {per_sample} in {phase}, on top of {fixed}.{doubt}",
        words::count(largest, "sample"),
    )
}

pub fn ddp_buckets(buckets: Bytes, saved: Bytes, peak: Bytes) -> String {
    format!(
        "DDP's buckets hold a second copy of the gradients, {buckets}. Sharing them would lower the peak by {saved} ({}).",
        words::percent(saved, peak),
    )
}

pub fn for_fragmentation(evidence: &DeviceEvidence<'_>) -> String {
    let order = "Make long-lived tensors before the large short-lived ones, and pad inputs to a few sizes.";
    if evidence.settings.expandable_segments {
        return order.to_owned();
    }
    let variable = evidence.settings.allocator_variable.as_deref().unwrap_or("PYTORCH_CUDA_ALLOC_CONF");
    format!("Set {variable}=expandable_segments:True. Or else {}", order.to_lowercase())
}
