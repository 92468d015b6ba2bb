//! `precision=P`, as an estimate: which blocks of a float32 job would be in half precision.
//!
//! A trace shows neither the casts that autocast would add nor a `.float()` that does nothing yet. So there is
//! a figure only for jobs in which those cannot be a tenth of the peak.

use memprof_format::{Bytes, Category, Device, Phase};
use rustc_hash::FxHashMap;

use super::{Outcome, Price, optimizer};
use crate::model::Ratio;
use crate::plan::code::SiteCode;
use crate::plan::job::{Job, Variant};
use crate::plan::step::{Block, Edits, Event, Step, StepKind, elements};

/// Parts of the names of the nodes whose operators autocast runs in half precision on a GPU, and in single.
/// Any other operator keeps the precision of its input.
const IN_HALF: [&str; 5] = ["Mm", "mmBackward", "Convolution", "Attention", "Linear"];
const IN_SINGLE: [&str; 7] = ["LayerNorm", "GroupNorm", "Softmax", "Embedding", "Pow", "Loss", "Exp"];
/// A tensor in single precision that is made for a softmax gets copies in both precisions. They are not
/// modelled, so such tensors must be less than this of what forward saves.
const MAX_SOFTMAX: Ratio = Ratio::new(1, 8);
const NO_FIGURE: &str = "there is no figure within 10%";

fn names(code: &SiteCode, parts: &[&str]) -> bool {
    code.node.iter().chain(&code.makes).any(|node| parts.iter().any(|part| node.contains(part)))
}

pub fn apply(job: &Job, variant: &mut Variant, name: &str) -> Outcome {
    let step = job.training_step()?;
    let try_it = "Record a few steps with it, and compare them with `diff`";
    match job.settings.precision.as_deref() {
        Some(recorded) if recorded == name => return Err("that is the job's precision already".to_owned()),
        Some("32-true") if name.ends_with("mixed") => {}
        _ => return Err(format!("{NO_FIGURE}, except from 32-true to mixed precision. {try_it}")),
    }
    if let Some(obstacle) = obstacle(job, step) {
        return Err(format!("{NO_FIGURE}, since {obstacle}. {try_it}"));
    }
    let is_fused = job.settings.optimizers.iter().flatten().any(|optimizer| optimizer.fused == Some(true));
    if is_fused {
        optimizer::check_fused_under(job, name)?;
    }
    for step in variant.of_kind(StepKind::Training) {
        halve(job, step);
    }
    Ok(Price { estimate: true, ..Price::new("learns something else: it computes in half precision") })
}

fn obstacle(job: &Job, step: &Step) -> Option<&'static str> {
    let (lives, (mut softmax, mut all)) = (step.lives(), (Bytes::ZERO, Bytes::ZERO));
    for (block, _) in step.made(Category::Activations) {
        let saver = lives[block].freed.map(|freed| job.code.at(step.events[freed].site));
        all += step.blocks[block].bytes;
        softmax += step.blocks[block].bytes * i64::from(saver.is_some_and(|code| code.runs("Softmax")));
    }
    let any = |test: fn(&SiteCode) -> bool| step.events.iter().any(|event| test(job.code.at(event.site)));
    let peak_of = |kind| {
        job.recorded
            .steps
            .iter()
            .filter(|step| step.kind == kind)
            .map(|step| job.traces[step.trace].row.peak_bytes)
            .max()
    };
    [
        (job.device == Device::Cpu, "the CPU's kernels need other scratch in half precision"),
        (job.is_compiled(), "the model is compiled"),
        (job.autocast, "the job uses autocast already"),
        (any(|code| code.checkpointed), "the job recomputes activations"),
        (any(|code| code.runs("Rnn")), "cuDNN decides what a recurrent layer keeps"),
        (softmax > MAX_SOFTMAX.of(all), "much of the peak is around a softmax, which keeps both precisions"),
        (
            peak_of(StepKind::Evaluation).map(|peak| peak * 2) > peak_of(StepKind::Training),
            "the peak may move to validation",
        ),
    ]
    .into_iter()
    .find_map(|(holds, why)| holds.then_some(why))
}

fn halve(job: &Job, step: &mut Step) {
    let (lives, trace) = (step.lives(), &job.traces[step.trace]);
    let (mut in_half, mut is_half, mut edits) = (FxHashMap::default(), false, Edits::default());
    let mut weights = FxHashMap::<&str, Bytes>::default();
    for block in trace.row.blocks.iter().filter(|block| block.category == Category::Parameters) {
        *weights
            .entry(trace.owner(block).and_then(|owner| owner.module.as_deref()).unwrap_or_default())
            .or_default() += block.bytes;
    }
    let last_events: FxHashMap<_, _> = step
        .events
        .iter()
        .enumerate()
        .filter_map(|(at, event)| Some((job.code.at(event.site).maker?, at)))
        .collect();
    for at in 0..step.events.len() {
        let (event, code) = (step.events[at], job.code.at(step.events[at].site));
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
            .map(|freed| job.code.at(step.events[freed].site))
            .filter(|code| code.node.is_some());
        let block = &mut step.blocks[event.block];
        let is_made_in_half = in_half.get(&code.maker.unwrap_or(event.site)) == Some(&true);
        let becomes_half = match saver.filter(|_| event.phase == Phase::Forward) {
            Some(saver) => names(saver, &IN_HALF) || is_made_in_half && !names(saver, &IN_SINGLE),
            None => is_made_in_half,
        };
        let owner = trace.row.blocks.get(block.recorded).and_then(|recorded| trace.owner(recorded));
        let is_single = match owner.and_then(elements) {
            Some((size, _)) => size == 4,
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
