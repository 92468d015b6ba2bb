//! What would lower a live set, going by what most of it is.

use memprof_format::tables::BlockGroup;
use memprof_format::{Bytes, Category};

use crate::evidence::Case;
use crate::model::Stage;

pub const MODEL_STATE: &[Category] = &[
    Category::Parameters,
    Category::Buffers,
    Category::Gradients,
    Category::OptimizerState,
    Category::Communication,
];
pub const OF_THE_STEP: &[Category] = &[Category::Activations, Category::Temporaries, Category::Inputs];

pub const FOR_THE_OPTIMIZER: &str = "A smaller batch will not help. Give the optimizer fused=True, which needs no scratch, or else foreach=False.";
pub const FOR_MODEL_STATE: &str = "A smaller batch will not help. Shard with strategy=\"fsdp\", freeze some layers, \
                                   or use an optimizer with less state.";

pub fn total(blocks: &[BlockGroup], categories: &[Category]) -> Bytes {
    blocks.iter().filter(|group| categories.contains(&group.category)).map(BlockGroup::bytes).sum()
}

pub fn for_the_step(case: &Case<'_>) -> String {
    if case.is(Stage::SCRIPT) && case.stage.trains() {
        return "Use a smaller batch and accumulate gradients, torch.autocast, or activation checkpointing."
            .to_owned();
    }
    if !case.is("fit") {
        return "Use a smaller batch.".to_owned();
    }
    let precision = if case.settings.mixed_precision { "" } else { " precision=\"bf16-mixed\"," };
    format!("Use a smaller batch with accumulate_grad_batches,{precision} or activation checkpointing.")
}
