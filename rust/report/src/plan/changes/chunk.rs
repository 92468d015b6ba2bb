//! `chunk=N`: the model's head and its loss run on a few rows at a time, and again in backward.

use std::ops::Range;
use std::sync::Arc;

use memprof_format::{Bytes, Category, Phase};
use rustc_hash::{FxHashMap, FxHashSet};

use super::checkpoint::made_in_forward;
use super::checkpoint::region::{Region, Rewrite};
use super::{Outcome, Price};
use crate::model::Label;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Edits, Event, Step, StepKind};
use crate::read::Life;
use crate::words;

/// The starts of the names of the nodes that may take a gradient as large as the logits. `_changes/logits.py`
/// does those operations on a few rows. Any other needs the whole tensor.
const BY_ROWS: [&str; 14] = [
    "NllLoss",
    "LogSoftmax",
    "Sum",
    "ToCopy",
    "Mul",
    "Div",
    "Tanh",
    "Add",
    "Neg",
    "Clone",
    "Slice",
    "Index",
    "View",
    "Reshape",
];
/// A block of at least one part in this many of the logits is taken to be made of them. A mask of booleans is.
const LIKE_THE_LOGITS: i64 = 4;

pub fn apply(job: &Job, variant: &mut Variant, pieces: i64) -> Outcome {
    job.training_step()?;
    let mut recomputed = 0.0;
    for step in variant.of_kind(StepKind::Training) {
        let region = find(job, step)?;
        let (again, all) =
            (made_in_forward(step, region.forward.clone()), made_in_forward(step, 0..step.events.len()));
        recomputed = again.0 as f64 / all.0.max(1) as f64;
        rewrite(job, step, &region, pieces);
    }
    Ok(Price { recomputed, ..Price::new("runs the last layer and the loss again") })
}

/// The path of the module that makes the logits.
pub fn head(job: &Job) -> Option<&str> {
    let step = job.training_step().ok()?;
    Some(job.code.at(step.events[find(job, step).ok()?.forward.start].site).module())
}

/// The end of forward, from the last matrix product with a weight.
fn find(job: &Job, step: &Step) -> Result<Region, String> {
    let code = |at: usize| job.code.at(step.events[at].site);
    if step.events.iter().any(|event| job.code.at(event.site).chunked) {
        return Err("the loss is computed in pieces already".to_owned());
    }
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
    if !makes("NllLoss") || job.pairs_samples() {
        return Err("only a linear layer with a cross-entropy is known to split by rows".to_owned());
    }
    check_head(job, step, &forward)?;
    let sites: FxHashSet<_> = step.events[forward.clone()].iter().map(|event| event.site).collect();
    let mut nodes = (backward..step.events.len())
        .filter(|at| code(*at).maker.is_some_and(|maker| sites.contains(&maker)));
    let first = nodes.next().ok_or("the loss was not differentiated")?;
    let region = Region { forward, backward: first..nodes.next_back().unwrap_or(first) + 1, caller: None };
    check_uses(job, step, &region).map(|()| region)
}

/// The change is made on the widest `torch.nn.Linear`, while its weight is at hand.
fn check_head(job: &Job, step: &Step, forward: &Range<usize>) -> Result<(), String> {
    let (head, events) = (job.code.at(step.events[forward.start].site), &step.events[forward.clone()]);
    let is_known =
        |heads: &Vec<String>| heads.iter().any(|path| words::module(path) == words::module(head.module()));
    if !head.in_linear || !job.settings.heads.as_ref().is_none_or(is_known) {
        return Err("the logits are not made by the model's widest torch.nn.Linear".to_owned());
    }
    let is_fsdps = |event: &Event| job.sites.site(event.site).is_work_of(&[Label::Fsdp]);
    let mut losses = events
        .iter()
        .filter(|event| job.code.at(event.site).makes.iter().any(|node| node.starts_with("NllLoss")));
    let Some(loss) = losses.next_back() else { return Ok(()) };
    let mut before_loss = events.iter().take_while(|event| event.site != loss.site);
    if job.sites.has_work_of(Label::Fsdp) && (before_loss.any(is_fsdps) || !job.code.at(loss.site).in_a_model)
    {
        return Err(
            "the logits leave their unit of FSDP before the loss, and are needed whole there".to_owned()
        );
    }
    Ok(())
}

/// All that is done with the logits must be possible on a few rows of them.
fn check_uses(job: &Job, step: &Step, region: &Region) -> Result<(), String> {
    let (head, code) =
        (step.events[region.forward.start].site, |at: usize| job.code.at(step.events[at].site));
    let size = |at: usize| step.blocks[step.events[at].block].scaling;
    // Logits that the job keeps for good do not count as following the batch, but what is made of them does.
    let of_head = region.forward.clone().filter(|at| step.events[*at].site == head).map(size).max();
    let logits = of_head
        .filter(|bytes| *bytes > Bytes::ZERO)
        .or(region.forward.clone().map(size).max())
        .unwrap_or_default();
    let is_large = |at: usize| size(at) * LIKE_THE_LOGITS >= logits;
    let by_rows = |node: &Arc<str>| BY_ROWS.iter().any(|start| node.starts_with(start));
    let loss =
        region.forward.clone().find(|at| code(*at).makes.iter().any(|node| node.contains("LogSoftmax")));
    let picks_rows = region.backward.clone().any(|at| code(at).node.as_ref().is_some_and(moves_rows));
    // The node of an addition or a copy allocates nothing, and so leaves no mark. Such a result leads to the loss
    // if it replaces the logits, or if it can be the copy that makes a slice contiguous.
    let leads_to_loss = |at: usize| {
        let mut releases = (at + 1..region.forward.end).take_while(|next| step.events[*next].frees);
        Some(at) < loss
            && (releases.any(is_large) || picks_rows && size(at) < logits * 2 && size(at) != logits)
    };
    let needs_all = |at: &usize| {
        let is_known = match &code(*at).node {
            Some(node) => code(*at).maker == Some(head) || by_rows(node),
            None => {
                step.events[*at].site == head || code(*at).makes.iter().any(by_rows) || leads_to_loss(*at)
            }
        };
        !step.events[*at].frees && is_large(*at) && !is_known
    };
    match region.forward.clone().chain(region.backward.clone()).find(needs_all) {
        Some(at) => {
            let site = job.sites.site(code(at).maker.unwrap_or(step.events[at].site));
            Err(format!("{} needs the logits whole", words::place(&site.place)))
        }
        None => Ok(()),
    }
}

fn moves_rows(node: &Arc<str>) -> bool {
    node.starts_with("Slice") || node.starts_with("Index")
}

/// As `_changes/pieces.py` runs. Forward keeps nothing of the logits. Backward makes the gradients of the head's
/// input and weight, adds each piece to them, and last computes whatever logits the job still holds.
fn rewrite(job: &Job, step: &mut Step, region: &Region, pieces: i64) {
    let mut rewrite = Rewrite::new(step);
    let Region { forward, backward, .. } = region;
    rewrite.keep_inputs(
        job,
        step,
        &Region { forward: forward.start..forward.start, backward: backward.clone(), caller: None },
    );
    let (lives, head) = (rewrite.lives.clone(), step.events[forward.start].site);
    let ends_inside = |block: usize| lives[block].freed.is_some_and(|freed| freed < backward.end);
    let made = |range: &Range<usize>| range.clone().filter(|at| !step.events[*at].frees).collect::<Vec<_>>();
    let (in_forward, in_backward) = (made(forward), made(backward));
    let block_at = |at: &usize| step.blocks[step.events[*at].block];
    let logits = in_forward.iter().map(|at| block_at(at).scaling).max().unwrap_or_default();
    let outlasts = |at: &&usize| !ends_inside(step.events[**at].block);
    let kept: Vec<_> = in_forward
        .iter()
        .filter(outlasts)
        .filter(|at| block_at(at).scaling * LIKE_THE_LOGITS >= logits)
        .copied()
        .collect();
    // Anything else that is never released, such as cuBLAS's workspace, is made only once.
    let is_gradient = |at: &&usize| {
        lives[step.events[**at].block].freed.is_some() || block_at(at).category == Category::Gradients
    };
    let gradients: Vec<_> = in_backward.iter().filter(outlasts).filter(is_gradient).copied().collect();
    let is_temporary = |at: &&usize| {
        let block = block_at(at);
        !outlasts(at) && (block.scaling > Bytes::ZERO || block.is_cast || backward.contains(at))
    };
    let split: FxHashSet<_> = in_forward
        .iter()
        .chain(&in_backward)
        .filter(is_temporary)
        .chain(&kept)
        .map(|at| step.events[*at].block)
        .collect();
    let edits = &mut rewrite.edits;
    let events: Vec<_> =
        (forward.start..backward.end).filter(|at| split.contains(&step.events[*at].block)).collect();
    events.iter().chain(&gradients).for_each(|at| edits.drop(*at));
    // Rows are picked from the head's input, so the copies that moved rows of the logits are not made.
    let is_a_move = |at: &usize| {
        let born = lives[step.events[*at].block].born.unwrap_or(*at);
        job.code.at(step.events[born].site).node.as_ref().is_some_and(moves_rows)
    };
    // No variable of the job's holds a piece. So what no node saves goes once the next tensor is made of it.
    let is_large = |block: usize| step.blocks[block].scaling * LIKE_THE_LOGITS >= logits;
    let is_unsaved =
        |block: usize| is_large(block) && lives[block].freed.is_none_or(|freed| !backward.contains(&freed));
    let (mut piece, mut unsaved) = (Vec::new(), None);
    for event in events.iter().filter(|at| !is_a_move(at)).map(|at| step.events[*at]) {
        if !event.frees || !is_unsaved(event.block) {
            piece.push(event);
        }
        if !event.frees && is_large(event.block) {
            let done = std::mem::replace(&mut unsaved, Some(event.block).filter(|block| is_unsaved(*block)));
            piece.extend(done.map(|block| Event { block, frees: true, ..event }));
        }
    }
    let of_forward = piece.iter().take_while(|event| event.phase == Phase::Forward).count();
    for at in &gradients {
        edits.insert(backward.start, step.events[*at]);
    }
    play(step, edits, &piece[..of_forward], (forward.start, Phase::Forward), pieces);
    play(step, edits, &piece, (backward.start, Phase::Backward), pieces);
    for at in kept {
        edits.insert(backward.end, Event { phase: Phase::Backward, ..step.events[at] });
    }
    if let Some(of_weight) = gradients
        .iter()
        .map(|at| step.events[*at])
        .filter(|event| job.code.at(event.site).maker == Some(head))
        .max_by_key(|event| step.blocks[event.block].bytes - step.blocks[event.block].scaling)
    {
        add_in_place(step, edits, of_weight.block, &lives);
    }
    rewrite.finish(step);
}

/// Inserts the events of one piece. The others are alike, and find the room that it leaves.
fn play(step: &mut Step, edits: &mut Edits, events: &[Event], (before, phase): (usize, Phase), pieces: i64) {
    let mut copies = FxHashMap::<usize, usize>::default();
    for event in events {
        let block = if event.frees {
            copies.remove(&event.block)
        } else {
            let copy = step.blocks[event.block].resized(pieces, 1);
            Some(*copies.entry(event.block).or_insert_with(|| step.add(copy)))
        };
        if let Some(block) = block {
            edits.insert(before, Event { block, phase, ..*event });
        }
    }
    let mut left: Vec<_> = copies.into_values().collect();
    left.sort_unstable();
    for (block, last) in left.into_iter().zip(events.last().into_iter().cycle()) {
        edits.insert(before, Event { block, frees: true, phase, ..*last });
    }
}

/// A linear layer's own gradient is a transposed view, so autograd makes a third tensor to add a tied embedding's
/// gradient to it. That of the pieces is no view, and is added to in place.
fn add_in_place(step: &Step, edits: &mut Edits, gradient: usize, lives: &[Life]) {
    let Some(freed) = lives[gradient].freed.filter(|freed| step.events[*freed].phase == Phase::Backward)
    else {
        return;
    };
    let Some(born) = (0..freed).rfind(|at| !step.events[*at].frees) else { return };
    let sum = step.events[born].block;
    if sum != gradient
        && step.blocks[sum].bytes == step.blocks[gradient].bytes
        && step.blocks[sum].category == Category::Gradients
    {
        edits.drop(freed);
        edits.drop(born);
        edits.insert(born, Event { block: gradient, frees: true, ..step.events[born] });
        edits.insert(born, step.events[born]);
    }
}
