//! Finds the step in which the gap between two ranks opened, and whether it closed or came back.
//!
//! The gap is noisy, so it is judged relative to its width at the heavier rank's peak.

use std::ops::RangeInclusive;

use memprof_format::{Bytes, Phase, Step};

use crate::model::Ratio;
use crate::read::ByStep;

/// The gap is open while it is above this much of its width at the peak.
const OPEN: Ratio = Ratio::new(1, 20);
/// A spell in which it is open counts only if it gets above this much of that width, or any noise would.
const WIDE: Ratio = Ratio::new(1, 2);
/// A gap that opens at under this much of that width is growing, and began before it counted as open.
const OPENS_NARROW: Ratio = Ratio::new(1, 4);
/// The gap opened a step earlier if the end of that step already had this much of its opening jump.
const TAKEN_THE_STEP_BEFORE: Ratio = Ratio::new(3, 4);
/// The usual rise is looked for within a tenth of the growth's length, on each side of where it opened.
const REACH_DIVISOR: usize = 10;
/// Two rises are of the same growth if neither is this many times the other.
const SIMILAR_WITHIN: i64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Onset {
    pub since: Step,
    pub until: Option<Step>,
    pub openings: usize,
    /// The gap in its first step, and in the peak's.
    pub gaps: (Bytes, Bytes),
}

/// Follows the gap in the phase of the heavier rank's peak. A gap in another phase may have another
/// cause, and does not set the peak. `read` gives the gaps of a phase in a range of steps.
pub fn find(read: impl Fn(Phase, RangeInclusive<Step>) -> ByStep, step: Step, phase: Phase) -> Option<Onset> {
    let mut gaps = read(phase, Step(i64::MIN)..=Step(i64::MAX));
    // Setup happens once, so what it left behind is followed between the steps.
    if phase == Phase::Setup {
        gaps.extend(read(Phase::Between, Step(step.0.saturating_add(1))..=Step(i64::MAX)));
    }
    let mut onset = around(&gaps, step)?;
    // Memory taken late in one step first shows in this phase of the next.
    let before = Step(onset.since.0.saturating_sub(1));
    if let Some(&(_, found)) = gaps.iter().find(|(step, _)| *step == before && phase != Phase::Setup)
        && let [(_, left)] = read(Phase::Between, before..=before)[..]
        && left > found
        && left - found >= TAKEN_THE_STEP_BEFORE.of(onset.gaps.0 - found)
    {
        onset.since = before;
    }
    Some(onset)
}

fn around(gaps: &[(Step, Bytes)], peak: Step) -> Option<Onset> {
    // A rank that stopped early has no row for the peak's step, and its last step stands in.
    let at = gaps.iter().rposition(|(step, _)| *step <= peak)?;
    let widest = Some(gaps[at].1).filter(|gap| *gap > Bytes::ZERO)?;
    let open = |gap: Bytes| gap > OPEN.of(widest);

    let spells = gaps.chunk_by(|a, b| open(a.1) == open(b.1));
    let spells: Vec<_> = spells.filter(|spell| spell.iter().any(|(_, gap)| *gap > WIDE.of(widest))).collect();
    let (opened, last) = (spells.first()?[0].0, spells.last()?.last()?.0);
    let mut first = gaps.partition_point(|(step, _)| *step < opened);
    if first <= at && gaps[first].1 < OPENS_NARROW.of(widest) {
        first = start_of_growth(gaps, first, at);
    }
    let until = (last < gaps.last()?.0).then_some(last);
    Some(Onset { since: gaps[first].0, until, openings: spells.len(), gaps: (gaps[first].1, widest) })
}

/// A gap that grows began before it was large. Follows it back through rises of the size, and at
/// the spacing, that it has from `first` to `peak`.
fn start_of_growth(gaps: &[(Step, Bytes)], mut first: usize, peak: usize) -> usize {
    let rise =
        |index: usize| gaps[index].1 - index.checked_sub(1).map_or(Bytes::ZERO, |before| gaps[before].1);
    // What tipped the gap over the threshold may have been a few bytes, so look a little around it.
    let reach = (peak - first) / REACH_DIVISOR;
    let usual = (first.saturating_sub(reach)..=first + reach).map(rise).max().unwrap_or_default();
    let similar =
        |index: &usize| rise(*index) * SIMILAR_WITHIN > usual && rise(*index) < usual * SIMILAR_WITHIN;
    let spacing = (peak - first).div_ceil((first + 1..=peak).filter(similar).count().max(1));
    while let Some(earlier) = (first.saturating_sub(spacing)..first).rev().find(similar) {
        first = earlier;
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The heavier rank peaks in forward of step `peak`.
    fn by_phase(count: i64, peak: i64, gap: impl Fn(i64, Phase) -> i64) -> (i64, Option<i64>, usize) {
        let read = |phase, steps: RangeInclusive<Step>| {
            let gaps = (0..count).map(|step| (Step(step), Bytes(gap(step, phase))));
            gaps.filter(|(step, _)| steps.contains(step)).collect()
        };
        let onset = find(read, Step(peak), Phase::Forward).unwrap();
        (onset.since.0, onset.until.map(|until| until.0), onset.openings)
    }

    fn steps(count: i64, peak: i64, gap: impl Fn(i64) -> i64) -> (i64, Option<i64>, usize) {
        by_phase(count, peak, |step, _| gap(step))
    }

    #[test]
    fn a_gap_from_the_start_is_open_since_step_zero() {
        assert_eq!(steps(100, 1, |_| 1000), (0, None, 1));
    }

    #[test]
    fn a_jump_is_dated_past_an_earlier_small_gap_and_past_noise() {
        assert_eq!(steps(100, 50, |step| if step < 50 { 30 } else { 1030 }), (50, None, 1));
        assert_eq!(steps(1000, 999, |step| step % 7 * 5 + if step < 48 { 0 } else { 1000 }), (48, None, 1));
    }

    #[test]
    fn scratch_in_another_phase_does_not_date_the_gap() {
        let gap = |step, phase| i64::from(step >= 10) * 4000 + i64::from(phase == Phase::Between) * 300;
        assert_eq!(by_phase(20, 10, gap), (10, None, 1));
    }

    #[test]
    fn memory_taken_after_the_peaks_phase_is_dated_to_its_own_step() {
        assert_eq!(
            by_phase(20, 4, |step, phase| i64::from((step, phase) >= (3, Phase::Backward)) * 1000),
            (3, None, 1)
        );
    }

    #[test]
    fn a_slow_leak_is_dated_to_its_first_step() {
        assert_eq!(steps(1000, 999, |step| (step - 99).max(0) * 64), (100, None, 1));
        assert_eq!(steps(1000, 999, |step| 64 + (step - 99).max(0) * 64), (100, None, 1));
        assert_eq!(steps(1000, 999, |step| (step + 1) * 64), (0, None, 1));
        assert_eq!(steps(1000, 999, |step| (step + 1) / 5 * 64), (4, None, 1));
        let a_little_less_when_it_grows = |step| (step + 1) / 5 * 1000 - i64::from(step % 5 == 4);
        assert_eq!(steps(200, 199, a_little_less_when_it_grows), (4, None, 1));
    }

    #[test]
    fn the_gap_is_open_above_a_twentieth_and_reopens_above_half() {
        let after = |gap| steps(20, 5, |step| if step < 10 { 1000 } else { gap });
        assert_eq!([after(50), after(51)], [(0, Some(9), 1), (0, None, 1)]);
        let again = |gap| steps(20, 5, |step| i64::from(step == 5) * 1000 + i64::from(step == 15) * gap).2;
        assert_eq!([again(500), again(501)], [1, 2]);
    }

    #[test]
    fn three_quarters_of_the_jump_date_it_to_the_step_before() {
        let since = |left| {
            by_phase(20, 4, |step, phase| {
                if (step, phase) == (3, Phase::Between) { left } else { i64::from(step > 3) * 1000 }
            })
            .0
        };
        assert_eq!([since(749), since(750)], [4, 3]);
    }

    #[test]
    fn a_spike_opens_and_closes() {
        assert_eq!(steps(100, 7, |step| if step == 7 { 1000 } else { 0 }), (7, Some(7), 1));
        assert_eq!(steps(100, 7, |step| if (7..=9).contains(&step) { 1000 } else { 0 }), (7, Some(9), 1));
    }

    #[test]
    fn a_gap_that_comes_back_is_not_a_spike() {
        assert_eq!(steps(22, 7, |step| if step % 4 == 3 { 1000 } else { 0 }), (3, Some(19), 5));
    }
}
