//! What would lower a live set, going by what most of it is.

use memprof_format::{Bytes, Framework, Phase};

use crate::evidence::DeviceEvidence;
use crate::model::Ratio;

/// Backward begins with all that its forward has saved, so a training forward never peaks far above it. One
/// that peaks above this, relative to every backward, may be evaluation that records a graph for nothing.
const FORWARD_WITHOUT_BACKWARD: Ratio = Ratio::new(5, 4);

pub const NONE_NEEDED: &str = "Nothing needs to change.";

pub const FOR_THE_OPTIMIZER: &str = "A smaller batch will not help. Give the optimizer fused=True, which needs no scratch, or else foreach=False.";

pub fn for_model_state(evidence: &DeviceEvidence<'_>) -> String {
    let first = match evidence.stage.framework {
        Framework::Lightning => "Shard with strategy=\"fsdp\"",
        Framework::Script => "Release any model that you have finished with, shard with FSDP",
    };
    format!(
        "A smaller batch will not help. {first}, freeze some layers, or use an optimizer with less state."
    )
}

/// For a step that needs `bytes` in `phase`.
pub fn for_the_step(evidence: &DeviceEvidence<'_>, phase: Phase, bytes: Bytes) -> String {
    if !evidence.stage.trains() {
        return "Use a smaller batch.".to_owned();
    }
    match evidence.stage.framework {
        Framework::Lightning => {
            let precision = if evidence.settings.mixed_precision { "" } else { " precision=\"bf16-mixed\"," };
            format!(
                "Use a smaller batch with accumulate_grad_batches,{precision} or activation checkpointing."
            )
        }
        // A plain loop does not say when it evaluates, so that is in the forward phase too.
        Framework::Script => match evidence.highest(|peak| peak.phase == Phase::Backward) {
            Some(backward)
                if phase == Phase::Forward && bytes > FORWARD_WITHOUT_BACKWARD.of(backward.bytes) =>
            {
                format!(
                    "No backward pass has needed more than {}. If this is evaluation, run it under torch.no_grad(). \
                 Otherwise give it a smaller batch.",
                    backward.bytes
                )
            }
            _ => "Use a smaller batch and accumulate gradients, torch.autocast, or activation checkpointing."
                .to_owned(),
        },
    }
}

pub fn for_fragmentation(evidence: &DeviceEvidence<'_>) -> String {
    let order = "Make long-lived tensors before the large short-lived ones, and pad inputs to a few sizes.";
    if evidence.settings.expandable_segments {
        return order.to_owned();
    }
    format!("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Or else {}", order.to_lowercase())
}
