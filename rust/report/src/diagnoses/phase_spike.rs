//! Validation, an epoch's end or a checkpoint needs well more than the training steps do.

use memprof_format::Phase;

use crate::advice::{ask, by_size, finding_at};
use crate::evidence::{DeviceEvidence, GrowthGroup, Spike};
use crate::model::{Asks, Finding, FindingCode};

/// Lightning's hooks that run in the validation phase after its last batch, where a smaller batch does not
/// help.
const AFTER_THE_BATCHES: [&str; 2] = ["on_validation_epoch_end", "on_validation_end"];

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let Some(spike @ Spike { peak, training, excess, gathered }) = Spike::find(evidence) else {
        return Vec::new();
    };
    let line = evidence.largest_line(spike.new_blocks());
    let what = match peak.phase {
        Phase::Validation => "Validation",
        Phase::Checkpoint => "Saving a checkpoint",
        _ => "The work between steps",
    };
    let mut message = format!(
        "{what} peaks at {} after step {}, {excess} above training's {}.",
        peak.bytes, peak.step, training.bytes
    );
    if let Some((site, bytes)) = line {
        message = format!("{message} {} makes {bytes} of it.", evidence.spell(site));
    }
    let stack = line.map(|(site, _)| evidence.sites.stack(site)).unwrap_or_default();
    let at_the_end = stack.iter().any(|frame| AFTER_THE_BATCHES.contains(&&*frame.function));
    let holder = gathered.and_then(GrowthGroup::path);
    let in_a_batch = holder.is_none() && peak.phase == Phase::Validation && !at_the_end;
    let batch = evidence.settings.eval_batch_size.filter(|_| in_a_batch);
    let fix = match (&holder, peak.phase) {
        (Some(holder), _) => {
            message = format!("{message} It works on all that {holder} has gathered.");
            "Reduce each batch as it comes, or gather on the CPU. torchmetrics has thresholds= and compute_on_cpu=True."
        }
        (None, Phase::Validation) if in_a_batch => {
            "Use a smaller validation batch. Training's batch can stay as it is."
        }
        (None, Phase::Checkpoint) => {
            "Move tensors to the CPU before copying them, or save a sharded checkpoint."
        }
        (None, _) => "Do that work in pieces and under torch.no_grad(), or on the CPU.",
    };
    vec![Finding {
        severity: by_size(excess),
        bytes: Some(excess),
        holder,
        message,
        fix: fix.to_owned(),
        question: batch.and_then(|size| ask(evidence, Asks::SmallerEvaluation(size))),
        figures: [
            ("peak_bytes", peak.bytes.0),
            ("training_peak_bytes", training.bytes.0),
            ("step", peak.step.0),
        ]
        .into(),
        ..finding_at(FindingCode::PhaseSpike, evidence, line.map(|(site, _)| site))
    }]
}
