//! Compares the heaviest rank's peak with the lightest's, and finds when the gap opened.

use std::collections::BTreeMap;

use memprof_format::tables::PhaseRow;
use memprof_format::{Bytes, Phase, RankReader, Run, Step};

use crate::model::{Imbalance, Peak, RankReport, by_weight, sum_by_line};

/// The gap counts as open while it is above this fraction of the spread.
const OPEN_ABOVE: i64 = 20;

pub fn find(run: &Run, ranks: &[RankReport]) -> Option<Imbalance> {
    let weighed = by_weight(ranks);
    let [(heavy, high), .., (light, low)] = weighed[..] else { return None };
    // One rank whose peak is only bounded could be the heaviest.
    if weighed.iter().any(|(_, peak)| peak.bytes.is_none()) {
        return None;
    }
    let spread = high.at_least_bytes - low.at_least_bytes;
    let (since_step, until_step) = if spread > Bytes::ZERO {
        let (heavier, lighter) = rayon::join(|| peaks(run, heavy, high), || peaks(run, light, high));
        open_steps(&gaps(&heavier, &lighter), high.step, spread)
            .map_or((None, None), |(since, until)| (Some(since), until))
    } else {
        (None, None)
    };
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
        since_step,
        until_step,
        by_line,
        by_category,
    })
}

type Peaks = BTreeMap<(Step, Phase), Bytes>;

/// A rank's exact peaks in the stage that `peak` is in.
fn peaks(run: &Run, rank: &RankReport, peak: &Peak) -> Peaks {
    let mut peaks = Peaks::new();
    let reader = RankReader::open(&run.ranks[&rank.rank]);
    for segment in reader.segments.iter().filter(|segment| segment.number == peak.segment) {
        segment.scan(|row: PhaseRow| {
            if Some(row.device) == rank.training_device && row.slack_bytes == Some(Bytes::ZERO) {
                let peak = peaks.entry((row.step, row.phase)).or_default();
                *peak = row.peak_bytes.max(*peak);
            }
        });
    }
    peaks
}

/// For each step that both ranks ran, the widest gap in any phase.
fn gaps(heavier: &Peaks, lighter: &Peaks) -> Vec<(Step, Bytes)> {
    let gaps = heavier.iter().filter_map(|(key, bytes)| Some((key.0, *bytes - *lighter.get(key)?)));
    let mut widest: Vec<(Step, Bytes)> = Vec::new();
    for (step, gap) in gaps {
        match widest.last_mut() {
            Some(last) if last.0 == step => last.1 = last.1.max(gap),
            _ => widest.push((step, gap)),
        }
    }
    widest
}

/// The first step of the gap around `peak`, and its last if it closed.
fn open_steps(gaps: &[(Step, Bytes)], peak: Step, spread: Bytes) -> Option<(Step, Option<Step>)> {
    let open = |gap: Bytes| gap * OPEN_ABOVE > spread;
    // A rank that stopped early has no row for the peak's step, and its last step stands in.
    let at = gaps.iter().rposition(|(step, _)| *step <= peak).filter(|at| open(gaps[*at].1))?;
    let mut first = gaps[..at].iter().rposition(|(_, gap)| !open(*gap)).map_or(0, |closed| closed + 1);
    // A gap that grows began before it was large. Follow it back while it keeps half its pace.
    let steps = i64::try_from(at - first + 1).ok()?;
    let grew = |index: usize| {
        let before = index.checked_sub(1).map_or(Bytes::ZERO, |before| gaps[before].1);
        (gaps[index].1 - before) * (2 * steps) >= gaps[at].1
    };
    let gradual = gaps[first].1 * 4 < gaps[at].1;
    while gradual && first > 0 && grew(first - 1) {
        first -= 1;
    }
    let last = gaps[at..].iter().position(|(_, gap)| !open(*gap)).map(|closed| gaps[at + closed - 1].0);
    Some((gaps[first].0, last))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(count: i64, peak: i64, gap: impl Fn(i64) -> i64) -> Option<(i64, Option<i64>)> {
        let gaps: Vec<_> = (0..count).map(|step| (Step(step), Bytes(gap(step)))).collect();
        open_steps(&gaps, Step(peak), Bytes(gap(peak)))
            .map(|(since, until)| (since.0, until.map(|until| until.0)))
    }

    #[test]
    fn a_gap_from_the_start_is_open_since_step_zero() {
        assert_eq!(steps(100, 1, |_| 1000), Some((0, None)));
    }

    #[test]
    fn a_jump_is_dated_past_an_earlier_small_gap_and_past_noise() {
        assert_eq!(steps(100, 50, |step| if step < 50 { 30 } else { 1030 }), Some((50, None)));
        assert_eq!(
            steps(1000, 999, |step| step % 7 * 5 + if step < 48 { 0 } else { 1000 }),
            Some((48, None))
        );
    }

    #[test]
    fn a_slow_leak_is_dated_to_its_first_step() {
        assert_eq!(steps(1000, 999, |step| (step - 99).max(0) * 64), Some((100, None)));
        assert_eq!(steps(1000, 999, |step| (step + 1) * 64), Some((0, None)));
    }

    #[test]
    fn a_spike_opens_and_closes() {
        assert_eq!(steps(100, 7, |step| if step == 7 { 1000 } else { 0 }), Some((7, Some(7))));
        assert_eq!(steps(100, 7, |step| if (7..=9).contains(&step) { 1000 } else { 0 }), Some((7, Some(9))));
    }
}
