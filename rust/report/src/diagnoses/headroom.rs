//! The largest batch that would fit.
//!
//! The planner works it out from a step's trace. A recording without traces has the moments of a steady step
//! that could be the peak, each split into a fixed part and one that scales with the batch. There, the moment
//! that allows the smallest batch decides.

use memprof_format::tables::{BlockGroup, PeakRow};
use memprof_format::{Bytes, Category, Device, Phase, Status};

use crate::advice::{ask, finding_at, fixes};
use crate::evidence::{DeviceEvidence, OF_THE_STEP};
use crate::model::{Asks, Finding, FindingCode};

/// If less than this scales with the batch, the allocator's rounding would decide the answer. A leak of this
/// size withholds the answer too.
const MEASURABLE: Bytes = Bytes(1 << 20);
/// The part of the limit that is left free, as a margin for the estimate's error.
const SPARE_PERCENT: i64 = 3;

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    find(evidence).into_iter().collect()
}

fn find(evidence: &DeviceEvidence<'_>) -> Option<Finding> {
    // With a leak, no batch fits for long. A step that ran out of memory never showed all that it needs.
    if !evidence.trains_here
        || evidence.stage.status == Status::Oom
        || evidence.growth.iter().any(|group| !group.is_cleared() && group.bytes >= MEASURABLE)
    {
        return None;
    }
    let (batch, limit, peak) =
        (evidence.settings.batch_size?, evidence.limit?.bytes, evidence.training_peak()?);
    let finding = Finding {
        bytes: Some((limit - peak.bytes).max(Bytes::ZERO)),
        fix: fixes::NONE_NEEDED.to_owned(),
        figures: [("batch_size", batch), ("limit_bytes", limit.0)].into(),
        ..finding_at(FindingCode::Headroom, evidence, None)
    };
    if evidence.scaling.is_empty() {
        // Of several ranks, the one with the least room decides.
        let (question, weight) = (ask(evidence, Asks::LargestBatch(limit)), Some((peak.bytes - limit).0));
        return Some(Finding { question, weight, ..finding });
    }
    from_moments(evidence, finding, batch, limit, peak)
}

fn from_moments(
    evidence: &DeviceEvidence<'_>,
    mut finding: Finding,
    batch: i64,
    limit: Bytes,
    peak: &PeakRow,
) -> Option<Finding> {
    evidence.scaling.iter().find(|row| row.scaling_bytes >= MEASURABLE)?;
    let usable = limit - Bytes(limit.0 / 100 * SPARE_PERCENT);
    // Near its limit, CUDA's allocator has about one of the largest blocks stranded in split segments.
    let strands = evidence.device != Device::Cpu && !evidence.settings.expandable_segments;
    let late = late_state(evidence);
    // If a later step peaked above the step that was split, with longer inputs say, the excess is taken to
    // scale with the batch.
    let traced = evidence.scaling.iter().map(|row| row.fixed_bytes + row.scaling_bytes).max()?;
    let added = (peak.bytes - traced - late).max(Bytes::ZERO) * i64::from(peak.phase != Phase::Optimizer);
    let moments = evidence.scaling.iter().filter_map(|row| {
        let fixed = row.fixed_bytes + late;
        let scaling = row.scaling_bytes + added * i64::from(row.phase != Phase::Optimizer);
        let cost = scaling + row.largest_bytes * i64::from(strands && row.phase != Phase::Optimizer);
        let fits = (i128::from((usable - fixed).0) * i128::from(batch)).checked_div(cost.0.into())?;
        Some((i64::try_from(fits.max(0)).unwrap_or(i64::MAX), fixed, scaling, row.phase))
    });
    let (largest, fixed, scaling, phase) = moments.min()?;
    // The margin must not turn down the batch that has just run.
    let largest = largest.max(batch);
    let per_sample = Bytes(scaling.0 / batch.max(1));
    finding.message = fixes::headroom(largest, batch, (limit, evidence.device), (per_sample, phase, fixed));
    finding.figures.extend([
        ("largest_batch", largest),
        ("bytes_per_sample", per_sample.0),
        ("fixed_bytes", fixed.0),
    ]);
    Some(Finding { weight: Some(-largest), ..finding })
}

/// Fixed memory that the job took after the step that was split: a cache, or the state of an optimizer that
/// first stepped later. It is measured at the optimizer's peak, where few of the batch's tensors are live.
fn late_state(evidence: &DeviceEvidence<'_>) -> Bytes {
    let Some(peak) = evidence.highest(|peak| peak.phase == Phase::Optimizer && !peak.first_step) else {
        return Bytes::ZERO;
    };
    let fixed_in = |wanted: fn(Phase) -> bool| {
        evidence.scaling.iter().filter(|row| wanted(row.phase)).map(|row| row.fixed_bytes).max()
    };
    let (traced, transient) = match fixed_in(|phase| phase == Phase::Optimizer) {
        // The fixed part of that phase includes the optimizer's scratch, so temporaries are not subtracted.
        Some(fixed) => (fixed, &[Category::Inputs, Category::Activations][..]),
        None => (fixed_in(|_| true).unwrap_or_default(), OF_THE_STEP),
    };
    let transient: Bytes = evidence.transient(peak, transient).map(BlockGroup::bytes).sum();
    (peak.bytes - transient - traced).max(Bytes::ZERO)
}
