//! Tells a figure that keeps rising from one that is noisy or jumps now and then, in bounded memory.

use memprof_format::Step;

/// The first samples are all kept, since a process's start is sampled densely on purpose.
const EARLY: usize = 24;
const MAX_POINTS: usize = 96;
/// A figure can jump once or twice for good reasons, as when a library is first used. A steady rise is what
/// remains without this many of the largest jumps.
const EXCUSED_JUMPS: usize = 2;

/// Samples of one figure, thinned out evenly whenever there are too many.
#[derive(Clone, Default)]
pub struct Trend {
    points: Vec<(Step, i64)>,
    stride: usize,
    skipped: usize,
    last: Option<(Step, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloorRise {
    pub steps: (Step, Step),
    pub total: i64,
    /// `total` without its largest jumps.
    pub steady: i64,
    pub last: i64,
}

impl FloorRise {
    pub fn per_step(self) -> f64 {
        self.total as f64 / self.steps.1.0.saturating_sub(self.steps.0.0).max(1) as f64
    }
}

impl Trend {
    pub fn add(&mut self, step: Step, value: i64) {
        let Some(point) = self.last.replace((step, value)) else { return };
        self.skipped += 1;
        if self.skipped > self.stride {
            self.skipped = 0;
            self.points.push(point);
        }
        if self.points.len() > MAX_POINTS {
            let later = self.points.split_off(EARLY);
            self.points.extend(later.into_iter().step_by(2));
            self.stride = self.stride * 2 + 1;
        }
    }

    /// Measures the figure's floor, which at each sample is the least that it is from then on. So memory that
    /// is taken and given back is no rise.
    pub fn rise(&self) -> Option<FloorRise> {
        let (last_step, last) = self.last?;
        let (mut floor, mut first_step, mut jumps) = (last, last_step, Vec::new());
        for &(step, value) in self.points.iter().rev() {
            if value < floor {
                jumps.push(floor.saturating_sub(value));
                (floor, first_step) = (value, step);
            }
        }
        jumps.sort_unstable_by(|a, b| b.cmp(a));
        let steady = jumps.iter().skip(EXCUSED_JUMPS).fold(0, |sum: i64, jump| sum.saturating_add(*jump));
        Some(FloorRise { steps: (first_step, last_step), total: last.saturating_sub(floor), steady, last })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rise(samples: i64, value: impl Fn(i64) -> i64) -> FloorRise {
        let mut trend = Trend::default();
        (0..samples).for_each(|step| trend.add(Step(step), value(step)));
        assert!(trend.points.len() <= MAX_POINTS);
        trend.rise().unwrap()
    }

    #[test]
    fn a_steady_rise_keeps_its_size_and_rate() {
        let rise = rise(100_001, |step| 500 + step * 3);
        assert_eq!((rise.total, rise.steps), (300_000, (Step(0), Step(100_000))));
        assert!(rise.steady > 250_000);
    }

    #[test]
    fn two_jumps_and_noise_are_not_steady() {
        assert_eq!(rise(50, |step| i64::from(step > 5) * 900 + i64::from(step > 30) * 700).steady, 0);
        assert_eq!(rise(50, |step| step % 2 * 1000).steady, 0);
    }
}
