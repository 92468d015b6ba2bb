//! Compares the heaviest rank's peak with the lightest's.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use memprof_format::tables::PhaseRow;
use memprof_format::{Bytes, Phase, RankReader, Run, Step};

use super::onset::{self, ByStep};
use crate::model::{Imbalance, RankReport, by_weight, sum_by_line};

pub fn find(run: &Run, ranks: &[RankReport]) -> Option<Imbalance> {
    let weighed = by_weight(ranks);
    let [(heavy, high), .., (light, low)] = weighed[..] else { return None };
    // One rank whose peak is only bounded could be the heaviest.
    if weighed.iter().any(|(_, peak)| peak.bytes.is_none()) {
        return None;
    }
    let spread = high.at_least_bytes - low.at_least_bytes;
    let gaps = |phase, steps: RangeInclusive<Step>| {
        let (heavier, lighter) = rayon::join(
            || peaks(run, heavy, high.segment, phase, &steps),
            || peaks(run, light, counterpart(heavy, high.segment, light), phase, &steps),
        );
        subtract(heavier, &lighter)
    };
    let onset = (spread > Bytes::ZERO).then(|| onset::date(gaps, high.step, high.phase)).flatten();
    let by_line = high.held.by_line.as_ref().zip(low.held.by_line.as_ref()).map(|(high, low)| {
        let gains = high.iter().map(|row| (row.place.clone(), row.bytes));
        sum_by_line(gains.chain(low.iter().map(|row| (row.place.clone(), Bytes::ZERO - row.bytes))))
    });
    let by_category =
        high.held.by_category.clone().zip(low.held.by_category.as_ref()).map(|(mut gap, low)| {
            for (category, bytes) in low {
                *gap.entry(*category).or_default() -= *bytes;
            }
            gap.retain(|_, bytes| *bytes != Bytes::ZERO);
            gap
        });
    Some(Imbalance {
        max_rank: heavy.rank,
        min_rank: light.rank,
        spread_bytes: spread,
        phase: high.phase,
        step: high.step,
        since_step: onset.map(|onset| onset.since),
        until_step: onset.and_then(|onset| onset.until),
        openings: onset.map(|onset| onset.openings),
        gaps: onset.map(|onset| onset.gaps),
        by_line,
        by_category,
    })
}

/// The segment of `other` that is the same stage. Their numbers differ if one rank has more of a script.
fn counterpart(rank: &RankReport, segment: i32, other: &RankReport) -> i32 {
    let alike = || {
        let name = &rank.stages.iter().find(|stage| stage.segment == segment)?.stage;
        let earlier =
            rank.stages.iter().filter(|stage| stage.stage == *name && stage.segment < segment).count();
        Some(other.stages.iter().filter(|stage| stage.stage == *name).nth(earlier)?.segment)
    };
    alike().unwrap_or(segment)
}

/// A rank's exact peaks in one phase of one segment.
fn peaks(run: &Run, rank: &RankReport, number: i32, phase: Phase, steps: &RangeInclusive<Step>) -> ByStep {
    let mut peaks = ByStep::new();
    let reader = RankReader::open(&run.ranks[&rank.rank]);
    for segment in reader.segments.iter().filter(|segment| segment.number == number) {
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

/// Keeps the steps that both have.
fn subtract(mut heavier: ByStep, lighter: &ByStep) -> ByStep {
    heavier.retain_mut(|(step, peak)| {
        let found = lighter.binary_search_by_key(step, |(step, _)| *step);
        found.map(|index| *peak -= lighter[index].1).is_ok()
    });
    heavier
}
