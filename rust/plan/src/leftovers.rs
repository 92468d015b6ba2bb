//! Decides which batch, if any, is followed by the blocks that one step leaves to the next.

use memprof_format::{Bytes, Category};

use crate::sites::Sites;
use crate::step::{Block, Step, StepKind, serves};

/// A tensor that each batch is concatenated to ends up as large as all the data, whatever the batch. It is made at
/// a site that grows, and outlives a smaller one from there.
pub fn fix_what_gathers(step: &mut Step, sites: &Sites) {
    let lives = step.lives();
    let (replaced, made): (Vec<_>, Vec<_>) = (0..lives.len())
        .filter(|at| {
            (lives[*at].born.is_some() || lives[*at].freed.is_some()) && sites.at(step.blocks[*at].site).grows
        })
        .partition(|at| lives[*at].born.is_none());
    for new in made {
        let (Block { site, bytes, .. }, life) = (step.blocks[new], lives[new]);
        let is_replaced = |old: &&usize| {
            let (block, freed) = (&step.blocks[**old], lives[**old].freed);
            block.site == site
                && block.bytes < bytes
                && life.born < freed
                && (life.freed.is_none() || life.freed > freed)
        };
        if let Some(&old) = replaced.iter().filter(is_replaced).max_by_key(|old| step.blocks[**old].bytes) {
            (step.blocks[old].scaling, step.blocks[new].scaling) = (Bytes::ZERO, Bytes::ZERO);
        }
    }
}

/// In a plain loop, the last batch of evaluation and its output stay in their variables while training goes on, and
/// the last batch of training stays during evaluation.
pub fn follow_their_own_kind(steps: &mut [Step], sites: &Sites) {
    let of_evaluation = |block: &Block| sites.at(block.site).in_validation;
    let evaluation =
        steps.iter().filter(|step| step.kind == StepKind::Evaluation).flat_map(|step| &step.blocks);
    let outputs: Vec<_> = evaluation
        .filter(|block| !block.old && block.scaling == block.bytes)
        .map(|block| (block.site, block.bytes))
        .collect();
    let is_output = |block: &Block| {
        outputs.iter().any(|(site, bytes)| *site == block.site && serves(block.bytes, *bytes))
    };
    for step in steps.iter_mut().filter(|step| step.kind != StepKind::Other) {
        let evaluates = step.kind == StepKind::Evaluation;
        for block in step.blocks.iter_mut().filter(|block| block.old) {
            let is_a_batch = block.category == Category::Inputs && block.scaling > Bytes::ZERO;
            if is_a_batch || (block.category == Category::Retained && is_output(block)) {
                block.follows_other_kind = of_evaluation(block) != evaluates;
                block.scaling = block.bytes * i64::from(!block.follows_other_kind);
            }
        }
    }
}
