//! Validation, an epoch's end or a checkpoint needs well more than the training steps do.

use memprof_format::tables::{BlockGroup, PeakRow};
use memprof_format::{Bytes, Category, Phase};

use super::by_size;
use crate::evidence::{DeviceEvidence, GrowthGroup, Retention, piled};
use crate::model::Finding;
use crate::words;

const WORTH_A_WORD: Bytes = Bytes(4 << 20);

pub struct Spike<'a> {
    peak: &'a PeakRow,
    training: &'a PeakRow,
    excess: Bytes,
    /// What was kept through an epoch, and is worked on all at once in the spike.
    pub gathered: Option<&'a GrowthGroup<'a>>,
}

fn new_blocks(peak: &PeakRow) -> impl Iterator<Item = &BlockGroup> {
    peak.blocks.iter().filter(|group| matches!(group.category, Category::Temporaries | Category::Inputs))
}

pub fn find<'a>(evidence: &'a DeviceEvidence<'a>) -> Option<Spike<'a>> {
    let training = evidence.training_peak().filter(|_| evidence.trains_here)?;
    let peak = evidence
        .highest(|peak| matches!(peak.phase, Phase::Validation | Phase::Checkpoint | Phase::Between))?;
    let new: Bytes = new_blocks(peak).map(BlockGroup::bytes).sum();
    // Growth alone raises every later phase, and is no spike.
    let within_an_epoch = |group: &&GrowthGroup<'_>| {
        group.retention == Retention::Variable && group.growth.is_some_and(|growth| !growth.outlived_an_epoch)
    };
    let gathered = evidence.growth.iter().find(within_an_epoch).filter(|group| {
        let kept = piled(group, &peak.blocks);
        kept * 10 >= peak.bytes && new * 2 >= kept && new > words::bytes(group.bytes_per_step * 2.0)
    });
    let level = |peak: &PeakRow| {
        peak.bytes - evidence.piled(&peak.blocks)
            + gathered.map_or(Bytes::ZERO, |group| piled(group, &peak.blocks))
    };
    let excess = (level(peak) - level(training)).min(peak.bytes - training.bytes);
    let stands_out = excess >= WORTH_A_WORD && excess * 4 >= training.bytes && new * 4 >= excess;
    stands_out.then_some(Spike { peak, training, excess, gathered })
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let Some(Spike { peak, training, excess, gathered }) = find(evidence) else { return Vec::new() };
    let line = evidence.largest_line(new_blocks(peak).map(|group| (group.site, group.bytes())));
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
    let at_the_end =
        stack.iter().any(|frame| matches!(&*frame.function, "on_validation_epoch_end" | "on_validation_end"));
    let holder = gathered.and_then(GrowthGroup::path);
    let fix = match (&holder, peak.phase) {
        (Some(holder), _) => {
            message = format!("{message} It works on all that {holder} has gathered.");
            "Reduce each batch as it comes, or gather on the CPU. torchmetrics has thresholds= and compute_on_cpu=True."
        }
        (None, Phase::Validation) if !at_the_end => {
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
        figures: [
            ("peak_bytes", peak.bytes.0),
            ("training_peak_bytes", training.bytes.0),
            ("step", peak.step.0),
        ]
        .into(),
        ..evidence.finding(line.map(|(site, _)| site))
    }]
}
