//! Each change as a rewriting of a job's steps. A change that cannot apply returns the reason.

mod accumulate;
pub(super) mod allocator;
pub mod batch;
mod bucket_view;
pub mod checkpoint;
mod chunk;
mod gradients;
mod optimizer;
mod precision;
mod shard;
mod spelling;
mod zero_grad;

use super::change::Change;
use super::job::{Job, Variant};
use crate::model::{Label, RefusedChange};

/// What a change asks of the user.
#[derive(Default)]
pub struct Price {
    /// Empty if it costs nothing.
    pub cost: String,
    pub code: String,
    pub estimate: bool,
    /// The share of forward that runs again in backward, by the bytes that it allocates.
    pub recomputed: f64,
}

impl Price {
    fn new(cost: impl Into<String>, code: impl Into<String>) -> Self {
        Self { cost: cost.into(), code: code.into(), ..Self::default() }
    }

    fn add(&mut self, other: &Self) {
        for (text, more, separator) in
            [(&mut self.cost, &other.cost, "; "), (&mut self.code, &other.code, "\n\n")]
        {
            if !text.is_empty() && !more.is_empty() {
                text.push_str(separator);
            }
            text.push_str(more);
        }
        self.estimate |= other.estimate;
        self.recomputed += other.recomputed;
    }
}

type Outcome = Result<Price, String>;

pub fn apply(job: &Job, changes: &[Change]) -> Result<(Variant, Price), RefusedChange> {
    let mut changes = changes.to_vec();
    changes.sort();
    changes.dedup();
    let (mut variant, mut total) = (job.recorded.clone(), Price::default());
    for group in changes.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
        let outcome = match group {
            [a, b, ..] if a.excludes(b) => Err("only one of them can be made".to_owned()),
            _ => apply_one(job, &mut variant, group, &changes),
        };
        let named = || group.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        total.add(&outcome.map_err(|reason| RefusedChange { change: named(), reason })?);
    }
    Ok((variant, total))
}

/// `group` has the changes of one kind, and `all` those that are made together.
fn apply_one(job: &Job, variant: &mut Variant, group: &[Change], all: &[Change]) -> Outcome {
    match &group[0] {
        Change::Precision(_)
        | Change::Optimizer(_)
        | Change::ZeroGradFirst
        | Change::BucketView
        | Change::Accumulate(_)
            if job.sites.has_work_of(Label::Deepspeed) =>
        {
            Err("DeepSpeed manages the gradients and the optimizer's step, which is not modelled".to_owned())
        }
        Change::Batch(size) => batch::of_training(job, variant, *size, all),
        Change::EvalBatch(size) => batch::of_evaluation(job, variant, *size),
        Change::Precision(name) => precision::apply(job, variant, name),
        Change::Chunk(pieces) => chunk::apply(job, variant, *pieces),
        Change::Checkpoint(_) => checkpoint::apply(job, variant, group),
        Change::Optimizer(kernel) => optimizer::apply(job, variant, *kernel, all),
        Change::ZeroGradFirst => zero_grad::apply(job, variant, all),
        Change::BucketView => bucket_view::apply(job, variant, all),
        Change::Accumulate(batches) => accumulate::apply(job, variant, *batches, all),
        Change::Shard(ranks) => shard::apply(job, variant, *ranks, all),
        Change::Allocator(settings) => allocator::apply(job, variant, settings),
    }
}

/// The batches in one step of the optimizer, after the changes.
fn accumulation(job: &Job, all: &[Change]) -> i64 {
    let changed = all
        .iter()
        .find_map(|change| if let Change::Accumulate(batches) = change { Some(*batches) } else { None });
    changed.or(job.settings.accumulation).unwrap_or(1)
}

/// Text as a string of Python, whatever it holds.
fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
