//! Compares the heaviest rank's peak with the lightest's.

use std::ops::RangeInclusive;

use memprof_format::{Bytes, Run, Step};

use super::onset;
use crate::model::{Imbalance, RankReport, by_weight, sum_by_line};
use crate::read::{ByStep, phase_peaks};

/// `None` unless there are two ranks or more, and every peak is exact.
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
            || phase_peaks(run, heavy, high.segment, phase, &steps),
            || phase_peaks(run, light, counterpart(heavy, high.segment, light), phase, &steps),
        );
        subtract(heavier, &lighter)
    };
    let onset = (spread > Bytes::ZERO).then(|| onset::find(gaps, high.step, high.phase)).flatten();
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

/// The segment of `other` that is the same stage as `segment` of `rank`. The numbers can differ, since only
/// some ranks may have recorded the script around their Trainers.
fn counterpart(rank: &RankReport, segment: i32, other: &RankReport) -> i32 {
    let alike = || {
        let kind = rank.stages.iter().find(|stage| stage.segment == segment)?.kind;
        let earlier =
            rank.stages.iter().filter(|stage| stage.kind == kind && stage.segment < segment).count();
        Some(other.stages.iter().filter(|stage| stage.kind == kind).nth(earlier)?.segment)
    };
    alike().unwrap_or(segment)
}

/// The gap between two ranks' peaks, in the steps that both have.
fn subtract(mut heavier: ByStep, lighter: &ByStep) -> ByStep {
    heavier.retain_mut(|(step, peak)| {
        let found = lighter.binary_search_by_key(step, |(step, _)| *step);
        found.map(|index| *peak -= lighter[index].1).is_ok()
    });
    heavier
}
