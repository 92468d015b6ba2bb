//! Reads one phase's peak in every step. That decodes the largest table, so it is done for two ranks only.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use memprof_format::tables::PhaseRow;
use memprof_format::{Bytes, Phase, Run, Step};

use crate::model::RankReport;

/// A figure for each step, in order.
pub type ByStep = Vec<(Step, Bytes)>;

/// The exact peaks of `phase` on the rank's training device, in the segment with that `number`.
pub fn phase_peaks(
    run: &Run,
    rank: &RankReport,
    number: i32,
    phase: Phase,
    steps: &RangeInclusive<Step>,
) -> ByStep {
    let mut peaks = ByStep::new();
    if let Some(segment) = run.segment(rank.rank, number) {
        segment.scan(|row: PhaseRow| {
            let wanted = row.phase == phase && steps.contains(&row.step);
            if wanted && Some(row.device) == rank.training_device && row.slack_bytes == Some(Bytes::ZERO) {
                peaks.push((row.step, row.peak_bytes));
            }
        });
    }
    // The validation batches inside a fit share a step.
    peaks.sort_unstable_by_key(|&(step, peak)| (step, Reverse(peak)));
    peaks.dedup_by_key(|(step, _)| *step);
    peaks
}
