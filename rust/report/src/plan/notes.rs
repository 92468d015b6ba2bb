//! What limits a plan's figures, in words.

use memprof_format::{Bytes, Category};

use super::Planner;
use super::change::Change;
use super::changes;
use super::job::Job;
use super::program::Program;
use super::step::StepKind;
use crate::words;

/// A recording to plan from should have this many times fewer samples than the batch that failed. It has to
/// fit, and it is not known how much of the step was still to come.
const SMALLER_RUN: i64 = 4;

/// Whether every figure of the job is only an estimate.
pub fn is_rough(planner: &Planner) -> bool {
    let job = &planner.job;
    planner.replay_is_exact == Some(false)
        || planner.untraced() > Bytes::ZERO
        || job.is_compiled()
        || job.benchmarks()
}

pub fn all(planner: &Planner) -> Vec<String> {
    let (job, mut notes) = (&planner.job, Vec::new());
    match job.failure {
        Some(failure) if failure.completed => notes.push(format!(
            "Step {} ran out of memory at {}. The figures are those of the whole step, whose rest is worked out.",
            failure.step, failure.reached
        )),
        Some(_) => notes.push(format!("{}.", words::capitalized(&without_a_whole_step(planner, None)))),
        None => {}
    }
    let untraced = format!(
        "The job peaked {} above its traced steps. Every figure is an estimate that includes that.",
        planner.untraced()
    );
    let others = [
        (
            planner.replay_is_exact == Some(false),
            "A replay of the recorded steps does not reproduce what was measured, as happens with several streams, \
             private pools and CUDA graphs. Every figure is an estimate.",
        ),
        (planner.untraced() > Bytes::ZERO, &untraced),
        (
            job.is_compiled(),
            "The model is compiled, and may be compiled differently after a change. Every figure is an estimate.",
        ),
        (
            job.benchmarks(),
            "cuDNN benchmarks its algorithms, and may choose others after a change. Every figure is an estimate.",
        ),
    ];
    notes.extend(others.iter().filter(|(holds, _)| *holds).map(|(_, note)| (*note).to_owned()));
    notes
}

/// The weights, the gradients and the optimizer's state, which no batch changes.
fn model_state(job: &Job) -> Bytes {
    let Some(step) = job.recorded.steps.last() else { return Bytes::ZERO };
    let is_weight = |category| matches!(category, Category::Parameters | Category::Buffers);
    let weights: Bytes =
        step.blocks.iter().filter(|block| is_weight(block.category)).map(|block| block.bytes).sum();
    let is_sharded = !["SingleDeviceStrategy", "DDPStrategy"].contains(&job.identity.strategy.as_str());
    // Of several optimizers, one's gradients may be gone before the next one's are made.
    match job.settings.optimizers.as_deref() {
        Some([optimizer]) if !is_sharded => {
            weights + optimizer.trainable_bytes * (i64::from(optimizer.moments.unwrap_or(0)) + 1)
        }
        _ => weights,
    }
}

/// The least that the job's tensors are known to reach.
pub fn at_least(job: &Job) -> Bytes {
    job.failure.map_or(job.measured_peak, |failure| failure.reached.max(job.measured_peak))
}

/// A clause with no full stop. `cap` is the limit that the job ran into.
pub fn without_a_whole_step(planner: &Planner, cap: Option<Bytes>) -> String {
    let job = &planner.job;
    let known = format!(
        "no whole step was recorded, so all that is known is that the job needs at least {}",
        at_least(job)
    );
    let state = model_state(job);
    if cap.is_some_and(|cap| state > cap) {
        return format!(
            "no batch can fit, if every trainable weight is used: the weights, their gradients and the optimizer's state come \
             to {state}. Train fewer weights, use an optimizer with less state, or shard them over several GPUs"
        );
    }
    let (name, size, change): (_, _, fn(i64) -> Change) = match job.failure.map(|failure| failure.kind) {
        Some(StepKind::Evaluation) => ("evaluation batch", job.settings.eval_batch_size, Change::EvalBatch),
        Some(StepKind::Training) => ("batch", job.settings.batch_size, Change::Batch),
        _ => return format!("{known}, before or between its batches"),
    };
    let Some(size) = size.filter(|size| *size > 1) else {
        return format!(
            "{known}. Record a few steps with smaller inputs, or on a larger device, and run `plan` on that"
        );
    };
    let may_fit = |size: &i64| {
        let peak = changes::apply(job, &[change(*size)])
            .map(|(variant, _)| Program::new(job, &variant).add_up().peak);
        *size == 1 || peak.is_ok_and(|peak| cap.is_none_or(|cap| peak <= cap))
    };
    let smaller =
        std::iter::successors(Some(size), |size| Some((size / 2).max(1))).find(may_fit).unwrap_or(1);
    format!(
        "{known}. Record a few steps with a{} {name} of {}. On that run, `plan --with {} --fit SIZE` says what makes this one fit",
        if name.starts_with('e') { "n" } else { "" },
        (smaller / SMALLER_RUN).max(1),
        change(size),
    )
}
