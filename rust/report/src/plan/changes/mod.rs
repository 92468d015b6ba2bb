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
pub(super) mod spelling;
mod zero_grad;

use std::collections::BTreeMap;

use spelling::Spelling;

use super::change::Change;
use super::job::{Job, Variant};
use crate::model::{Label, RefusedChange};
use crate::words;

/// What a change costs, beside typing it.
#[derive(Default)]
pub struct Price {
    /// Empty if it costs nothing.
    pub cost: String,
    pub estimate: bool,
    /// The share of forward that runs again in backward, by the bytes that it allocates.
    pub recomputed: f64,
}

impl Price {
    fn new(cost: impl Into<String>) -> Self {
        Self { cost: cost.into(), ..Self::default() }
    }

    fn add(&mut self, other: &Self) {
        if !self.cost.is_empty() && !other.cost.is_empty() {
            self.cost.push_str("; ");
        }
        self.cost.push_str(&other.cost);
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
        Change::Chunk(_) if job.code.ran("deepspeed/runtime/zero/stage3.py") => {
            Err("DeepSpeed's ZeRO-3 releases the last layer's weight before the loss".to_owned())
        }
        Change::Checkpoint(_) | Change::Chunk(_) if job.code.ran("torch/nn/parallel/parallel_apply.py") => {
            Err("it cannot be made on DataParallel's replicas. Use DistributedDataParallel".to_owned())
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

/// What to type for changes that can be made: one line for all that this package makes, and then each setting.
pub fn code(job: &Job, changes: &[Change]) -> String {
    let mut changes = changes.to_vec();
    changes.sort();
    changes.dedup();
    let scales_loss = job.code.ran("torch/amp/grad_scaler.py");
    let spelling = Spelling { framework: job.stage.framework, settings: &job.settings, scales_loss };
    let (ours, settings): (Vec<_>, Vec<_>) =
        changes.iter().partition(|change| spelling.is_made_by_us(change));
    let mut by_model = BTreeMap::<_, Vec<_>>::new();
    for change in &ours {
        let path = match change {
            Change::Checkpoint(pattern) => pattern,
            _ => chunk::head(job).unwrap_or_default(),
        };
        by_model.entry(job.model_of(path)).or_default().push(change.to_string());
    }
    let lines = by_model.into_iter().map(|(model, mut changes)| {
        // So that layer 10 follows layer 9.
        changes.sort_by_key(|change| {
            (change.rsplit_once('.').map_or(change.clone(), |(parent, _)| parent.to_owned()), change.len())
        });
        let which =
            model.map(|class| format!("# `model` is the {}\n", words::clean(class))).unwrap_or_default();
        which + &spelling.line(&words::change_list(&changes))
    });
    let settings = settings.into_iter().map(|change| match change {
        Change::Shard(ranks) => shard::code(job, *ranks),
        _ => spelling.setting(change),
    });
    let parts = lines.chain(checkpoint::own_switch(job, &changes)).chain(settings);
    let code = parts.collect::<Vec<_>>().join("\n");
    // Lightning is two packages, whose classes do not mix.
    [
        ("pytorch_lightning/trainer/trainer.py", "pytorch", "pytorch_lightning"),
        ("lightning_fabric/fabric.py", "fabric", "lightning_fabric"),
    ]
    .into_iter()
    .filter(|(file, ..)| job.code.ran(file))
    .fold(code, |code, (_, part, package)| {
        code.replace(&format!("from lightning.{part}."), &format!("from {package}."))
    })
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
