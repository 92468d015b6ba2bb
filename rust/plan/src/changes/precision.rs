//! `precision=P`, as an estimate: which blocks of a float32 job would be in half precision.
//!
//! A trace shows neither the casts that autocast would add nor a `.float()` that does nothing yet. So there is
//! a figure only for jobs in which those cannot be a tenth of the peak.

use memprof_format::{Bytes, Category, Device, Phase};
use rustc_hash::FxHashMap;

use crate::job::{Job, Variant};
use crate::ratio::Ratio;
use crate::refusal::Refusal;
use crate::sites::Site;
use crate::step::{Block, Edits, Event, Step, StepKind};

/// Parts of the names of the nodes whose operators autocast runs in half precision on a GPU, and in single.
/// Any other operator keeps the precision of its input.
const IN_HALF: [&str; 5] = ["Mm", "mmBackward", "Convolution", "Attention", "Linear"];
const IN_SINGLE: [&str; 7] = ["LayerNorm", "GroupNorm", "Softmax", "Embedding", "Pow", "Loss", "Exp"];
/// A tensor in single precision that is made for a softmax gets copies in both precisions. They are not
/// modelled, so such tensors must be less than this of what forward saves.
const MAX_SOFTMAX: Ratio = Ratio::new(1, 8);

fn names(code: &Site, parts: &[&str]) -> bool {
    code.node.iter().chain(&code.makes).any(|node| parts.iter().any(|part| node.contains(part)))
}

pub fn apply(job: &Job, variant: &mut Variant, name: &str) -> Result<(), Refusal> {
    let step = job.training_step()?;
    match job.setup.precision.as_deref() {
        Some(recorded) if recorded == name => return Err(Refusal::AlreadyMade),
        Some("32-true") if name.ends_with("mixed") => {}
        _ => return Err(Refusal::NotFromSingleToMixed),
    }
    if let Some(obstacle) = obstacle(job, step) {
        return Err(obstacle);
    }
    for step in variant.of_kind(StepKind::Training) {
        halve(job, step);
    }
    variant.estimate = true;
    Ok(())
}

fn obstacle(job: &Job, step: &Step) -> Option<Refusal> {
    let (lives, (mut softmax, mut all)) = (step.lives(), (Bytes::ZERO, Bytes::ZERO));
    for (block, _) in step.made(Category::Activations) {
        let saver = lives[block].freed.map(|freed| job.sites.at(step.events[freed].site));
        all += step.blocks[block].bytes;
        softmax += step.blocks[block].bytes * i64::from(saver.is_some_and(|code| code.runs("Softmax")));
    }
    let peak_of = |kind| {
        job.recorded
            .steps
            .iter()
            .filter(|step| step.kind == kind)
            .map(|step| job.traces[step.trace].peak)
            .max()
    };
    [
        (job.setup.device == Device::Cpu, Refusal::OnTheCpu),
        (job.is_compiled(), Refusal::Compiled),
        (job.autocast, Refusal::UsesAutocast),
        (job.has_site(step, |code| code.checkpointed), Refusal::Recomputes),
        (job.has_site(step, |code| code.runs("Rnn")), Refusal::Recurrent),
        (softmax > MAX_SOFTMAX.of(all), Refusal::LargeSoftmax),
        (
            peak_of(StepKind::Evaluation).map(|peak| peak * 2) > peak_of(StepKind::Training),
            Refusal::LargeEvaluation,
        ),
    ]
    .into_iter()
    .find_map(|(holds, why)| holds.then_some(why))
}

fn halve(job: &Job, step: &mut Step) {
    let (lives, trace) = (step.lives(), &job.traces[step.trace]);
    let (mut in_half, mut is_half, mut edits) = (FxHashMap::default(), false, Edits::default());
    let mut weights = FxHashMap::<&str, Bytes>::default();
    for block in step.blocks.iter().filter(|block| block.category == Category::Parameters) {
        let rounded = trace.allocation(block).map_or(Bytes::ZERO, |allocation| allocation.bytes);
        *weights.entry(job.module_of(step, block)).or_default() += rounded;
    }
    let last_events: FxHashMap<_, _> = step
        .events
        .iter()
        .enumerate()
        .filter_map(|(at, event)| Some((job.sites.at(event.site).maker?, at)))
        .collect();
    for at in 0..step.events.len() {
        let (event, code) = (step.events[at], job.sites.at(step.events[at].site));
        if event.frees {
            continue;
        }
        if event.phase == Phase::Forward {
            is_half = names(code, &IN_HALF) || is_half && !names(code, &IN_SINGLE);
            in_half.insert(event.site, is_half);
            // Backward needs the weight's copy.
            let weight = names(code, &IN_HALF).then(|| weights.remove(code.module())).flatten();
            if let Some((bytes, last)) = weight.zip(last_events.get(&event.site)) {
                let cast = Block {
                    is_cast: true,
                    ..Block::new(event.site, Category::Activations, Bytes(bytes.0 / 2))
                };
                let block = step.add(cast);
                edits.insert(at, Event { block, ..event });
                edits.free(step, block, last + 1);
            }
        }
        let saver = lives[event.block]
            .freed
            .map(|freed| job.sites.at(step.events[freed].site))
            .filter(|code| code.node.is_some());
        let block = &mut step.blocks[event.block];
        let is_made_in_half = in_half.get(&code.maker.unwrap_or(event.site)) == Some(&true);
        let becomes_half = match saver.filter(|_| event.phase == Phase::Forward) {
            Some(saver) => names(saver, &IN_HALF) || is_made_in_half && !names(saver, &IN_SINGLE),
            None => is_made_in_half,
        };
        let is_single = match trace.tensor(block).and_then(|tensor| tensor.element_bytes) {
            Some(size) => size == 4,
            // Those nodes save a mask, and indices.
            None => !saver.is_some_and(|saver| {
                event.phase == Phase::Forward
                    && event.site == saver.maker.unwrap_or(event.site)
                    && (saver.runs("Dropout") || saver.runs("WithIndices"))
            }),
        };
        if becomes_half && is_single {
            *block = block.resized(2, 1);
        }
    }
    edits.apply(step);
}
