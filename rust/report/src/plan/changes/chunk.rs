//! `chunk=N`: the model's head and its loss run on a few rows at a time, each piece under a checkpoint.

use std::ops::Range;

use memprof_format::{Bytes, Category, Phase};
use rustc_hash::{FxHashMap, FxHashSet};

use super::checkpoint::made_in_forward;
use super::checkpoint::region::{Region, Rewrite};
use super::{Outcome, Price};
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Event, Step, StepKind};
use crate::words;

pub fn apply(job: &Job, variant: &mut Variant, pieces: i64) -> Outcome {
    let recorded = job.training_step()?;
    let head = recorded.events[find(job, recorded)?.forward.start].site;
    let mut recomputed = 0.0;
    for step in variant.of_kind(StepKind::Training) {
        let region = find(job, step)?;
        let (again, all) =
            (made_in_forward(step, region.forward.clone()), made_in_forward(step, 0..step.events.len()));
        recomputed = again.0 as f64 / all.0.max(1) as f64;
        rewrite(step, &region, pieces, job.caches_casts());
    }
    let (site, module) = (job.sites.site(head), job.path_in_its_model(job.code.at(head).module()));
    let line = job.sites.own_line(site).map_or_else(|| site.place.clone(), |own| own.place());
    let name = if module.is_empty() { "the last layer".to_owned() } else { words::module(module) };
    let code = format!(
        "# In place of the logits and their loss, under {}.
# `head` is {}, `hidden` is its input, and `targets` has the right class for each row.
# A causal language model's targets are its tokens shifted by one.
from torch.utils.checkpoint import checkpoint
def chunked_loss(head, hidden, targets):
    def piece(hidden, targets):
        return torch.nn.functional.cross_entropy(head(hidden).float(), targets, reduction=\"sum\")
    pieces = zip(hidden.flatten(0, -2).chunk({pieces}), targets.flatten().chunk({pieces}))
    total = sum(checkpoint(piece, *each, use_reentrant=False) for each in pieces)
    return total / (targets != -100).sum()",
        words::clean(&words::place(&line)),
        words::clean(&name),
    );
    let cost = "runs the last layer and the loss again, in code that you write";
    Ok(Price { recomputed, ..Price::new(cost, code) })
}

/// The end of forward, from the last matrix product with a weight.
fn find(job: &Job, step: &Step) -> Result<Region, String> {
    let code = |at: usize| job.code.at(step.events[at].site);
    let backward = step
        .events
        .iter()
        .position(|event| event.phase == Phase::Backward)
        .ok_or("the step has no backward")?;
    if step.events[backward..]
        .iter()
        .any(|event| event.phase == Phase::Forward && job.code.at(event.site).uses_a_weight())
    {
        return Err("the step has more than one loss".to_owned());
    }
    if job.is_compiled() {
        return Err("the model is compiled, and the compiler decides what its loss keeps".to_owned());
    }
    let head = (0..backward).rfind(|at| !step.events[*at].frees && code(*at).uses_a_weight());
    let forward = step.run_around(head.ok_or("no last layer with a weight was found")?).start..backward;
    if forward.clone().any(|at| code(at).checkpointed) {
        return Err("the loss is computed under a checkpoint already".to_owned());
    }
    let largest = |events: &[Event]| {
        events.iter().filter(|event| !event.frees).map(|event| step.blocks[event.block].scaling).max()
    };
    if largest(&step.events[forward.clone()]) <= largest(&step.events[..forward.start]) {
        return Err("the largest tensors are not the logits and their loss".to_owned());
    }
    let makes =
        |node: &str| forward.clone().any(|at| code(at).makes.iter().any(|name| name.starts_with(node)));
    // Another loss may need all rows at once, as a contrastive one does.
    if !makes("NllLossBackward") || makes("Convolution") || !is_a_layer(job, step, &forward) {
        return Err("only a linear layer with a cross-entropy is known to split by rows".to_owned());
    }
    let sites: FxHashSet<_> = step.events[forward.clone()].iter().map(|event| event.site).collect();
    let mut nodes = (backward..step.events.len())
        .filter(|at| code(*at).maker.is_some_and(|maker| sites.contains(&maker)));
    let first = nodes.next().ok_or("the loss was not differentiated")?;
    Ok(Region { forward, backward: first..nodes.next_back().unwrap_or(first) + 1 })
}

/// Whether the product that `forward` starts with is by a weight, and not of two activations. Either it has a
/// module to itself, or its node makes a gradient that does not follow the batch.
fn is_a_layer(job: &Job, step: &Step, forward: &Range<usize>) -> bool {
    let (head, last) = (step.events[forward.start].site, step.events[forward.end - 1].site);
    let module = job.code.at(head).module();
    let has_module = !module.is_empty()
        && module != job.code.at(last).module()
        && job.code.called_by(module).next().is_none();
    let is_gradient = |event: &Event| {
        let (code, block) = (job.code.at(event.site), step.blocks[event.block]);
        !event.frees && code.maker == Some(head) && code.uses_a_weight() && block.scaling == Bytes::ZERO
    };
    !job.pairs_samples() && (has_module || step.events[forward.end..].iter().any(is_gradient))
}

fn rewrite(step: &mut Step, region: &Region, pieces: i64, keeps_casts: bool) {
    let mut rewrite = Rewrite::new(step);
    rewrite.keep_inputs(
        step,
        &Region { forward: region.forward.start..region.forward.start, backward: region.backward.clone() },
    );
    let lives = rewrite.lives.clone();
    let ends_inside = |block: usize| lives[block].freed.is_some_and(|freed| freed < region.backward.end);
    let is_split = |block: usize| {
        let (born, made) = (lives[block].born, step.blocks[block]);
        let of_forward = born.is_some_and(|born| region.forward.contains(&born))
            && (made.scaling > Bytes::ZERO || made.is_cast);
        (of_forward || born.is_some_and(|born| region.backward.contains(&born))) && ends_inside(block)
    };
    let split: Vec<_> = (0..region.backward.end).filter(|at| is_split(step.events[*at].block)).collect();
    for at in &split {
        rewrite.edits.drop(*at);
    }
    // Every piece makes a whole gradient for the head's weight, which is then added to the first one's.
    let is_gradient = |at: &usize| {
        let (event, block) = (step.events[*at], step.blocks[step.events[*at].block]);
        // Anything else that is never released, such as cuBLAS's workspace, is made only once.
        let comes_again = lives[event.block].freed.is_some() || block.category == Category::Gradients;
        !event.frees && !ends_inside(event.block) && block.scaling == Bytes::ZERO && comes_again
    };
    let gradients: Vec<_> = region.backward.clone().filter(is_gradient).collect();
    let mut later_piece = [split.as_slice(), &gradients].concat();
    later_piece.sort_unstable();
    let in_forward = &split[..split.partition_point(|at| *at < region.forward.end)];
    // Unless it has been cast, the weight's gradient is a transposed view, which autograd does not add to in
    // place. So the second piece also makes the sum of the first two.
    let is_cast = split.iter().any(|at| step.blocks[step.events[*at].block].is_cast);
    let of_weight =
        gradients.iter().map(|at| step.events[*at]).max_by_key(|event| step.blocks[event.block].bytes);
    let summed = of_weight.filter(|_| !is_cast && pieces > 1);
    let mut play = |events: &[usize], place: &dyn Fn(usize) -> usize, phase| {
        let mut copies = FxHashMap::<usize, usize>::default();
        for &at in events {
            let event = step.events[at];
            // Where nothing is saved, a weight's copy goes as soon as its operator has run.
            if phase == Phase::Forward && !keeps_casts && event.site != step.events[region.forward.start].site
            {
                for (_, block) in copies.extract_if(|_, copy| step.blocks[*copy].is_cast) {
                    rewrite.edits.insert(place(at), Event { block, frees: true, ..event });
                }
            }
            let block = if event.frees {
                copies.remove(&event.block)
            } else {
                let copy = step.add(step.blocks[event.block].resized(pieces, 1));
                Some(*copies.entry(event.block).or_insert(copy))
            };
            if let Some(block) = block {
                rewrite.edits.insert(place(at), Event { block, phase, ..event });
            }
        }
        let (mut left, last): (Vec<_>, _) =
            (copies.into_values().collect(), events.last().copied().unwrap_or(0));
        left.sort_unstable();
        for block in left {
            rewrite.edits.insert(place(last), Event { block, frees: true, phase, ..step.events[last] });
        }
    };
    for _ in 0..pieces {
        play(in_forward, &|_| region.forward.start, Phase::Forward);
    }
    play(&split, &|at| at.max(region.backward.start), Phase::Backward);
    for _ in 1..pieces {
        play(&later_piece, &|_| region.backward.end, Phase::Backward);
    }
    if let Some(event) = summed {
        let blocks = [(); 2].map(|()| step.add(step.blocks[event.block].resized(pieces, 1)));
        for frees in [false, true] {
            for block in blocks {
                rewrite.edits.insert(region.backward.end, Event { block, frees, ..event });
            }
        }
    }
    rewrite.finish(step);
}
