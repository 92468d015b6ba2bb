//! What would lower a live set, going by what most of it is.

use memprof_format::tables::BlockGroup;
use memprof_format::{Bytes, Category, Phase};

use crate::evidence::DeviceEvidence;
use crate::model::StageReport;

pub const MODEL_STATE: &[Category] = &[
    Category::Parameters,
    Category::Buffers,
    Category::Gradients,
    Category::OptimizerState,
    Category::Communication,
];
pub const OF_THE_STEP: &[Category] = &[Category::Activations, Category::Temporaries, Category::Inputs];

pub const FOR_THE_OPTIMIZER: &str = "A smaller batch will not help. Give the optimizer fused=True, which needs no scratch, or else foreach=False.";

pub fn total(blocks: &[BlockGroup], categories: &[Category]) -> Bytes {
    blocks.iter().filter(|group| categories.contains(&group.category)).map(BlockGroup::bytes).sum()
}

pub fn for_model_state(evidence: &DeviceEvidence<'_>) -> String {
    let first = if evidence.is(StageReport::SCRIPT) {
        "Release any model that you have finished with, shard with FSDP"
    } else {
        "Shard with strategy=\"fsdp\""
    };
    format!(
        "A smaller batch will not help. {first}, freeze some layers, or use an optimizer with less state."
    )
}

/// For a step that needs `bytes` in `phase`.
pub fn for_the_step(evidence: &DeviceEvidence<'_>, phase: Phase, bytes: Bytes) -> String {
    if evidence.is(StageReport::SCRIPT) && evidence.stage.trains() {
        // Backward begins with all that its forward has saved, and a plain loop does not say when it validates.
        return match evidence.highest(|peak| peak.phase == Phase::Backward) {
            Some(backward) if phase == Phase::Forward && bytes * 4 > backward.bytes * 5 => format!(
                "No backward pass has needed more than {}. If this is evaluation, run it under torch.no_grad(). \
                 Otherwise give it a smaller batch.",
                backward.bytes
            ),
            _ => "Use a smaller batch and accumulate gradients, torch.autocast, or activation checkpointing."
                .to_owned(),
        };
    }
    if !evidence.is("fit") {
        return "Use a smaller batch.".to_owned();
    }
    let precision = if evidence.settings.mixed_precision { "" } else { " precision=\"bf16-mixed\"," };
    format!("Use a smaller batch with accumulate_grad_batches,{precision} or activation checkpointing.")
}
