//! Figures by step, in bounded memory however long the run is. Merging steps keeps the highest, so
//! no peak is lost.

use memprof_format::{Bytes, Step};

/// Several figures, each for the same buckets of steps. Bucket 0 starts at step 0.
#[derive(Clone)]
pub struct StepSeries {
    max_buckets: usize,
    /// A bucket is `1 << shift` steps wide.
    shift: u32,
    last_step: i64,
    columns: Vec<Vec<Option<Bytes>>>,
}

impl StepSeries {
    pub fn new(max_buckets: usize) -> Self {
        Self { max_buckets, shift: 0, last_step: 0, columns: Vec::new() }
    }

    pub fn add(&mut self, column: usize, step: Step, value: Option<Bytes>) {
        if value.is_none() || step.0 < 0 {
            return;
        }
        self.reach(step, self.max_buckets);
        let bucket = bucket(step.0, self.shift);
        if self.columns.len() <= column {
            self.columns.resize(column + 1, Vec::new());
        }
        let column = &mut self.columns[column];
        if column.len() <= bucket {
            column.resize(bucket + 1, None);
        }
        column[bucket] = column[bucket].max(value);
    }

    /// Widens the buckets until `buckets` of them, or one, reach `step` and all steps seen so far.
    pub fn reach(&mut self, step: Step, buckets: usize) {
        self.last_step = self.last_step.max(step.0);
        while bucket(self.last_step, self.shift) >= buckets.max(1) {
            self.shift += 1;
            for column in &mut self.columns {
                *column = column.chunks(2).map(|pair| pair.iter().copied().max().flatten()).collect();
            }
        }
    }

    /// The highest of the columns in `range`, as a series of one column.
    pub fn highest(&self, range: std::ops::Range<usize>) -> Self {
        let at = |bucket| range.clone().filter_map(|column| *self.column(column).get(bucket)?).max();
        Self { columns: vec![(0..=bucket(self.last_step, self.shift)).map(at).collect()], ..*self }
    }

    /// Empty if the figure was never measured.
    pub fn column(&self, column: usize) -> &[Option<Bytes>] {
        self.columns.get(column).map_or(&[], Vec::as_slice)
    }

    pub fn peak(&self) -> Option<Bytes> {
        self.columns.iter().flatten().copied().max().flatten()
    }

    pub fn steps_per_bucket(&self) -> u64 {
        1 << self.shift
    }

    pub fn last_step(&self) -> Step {
        Step(self.last_step)
    }
}

fn bucket(step: i64, shift: u32) -> usize {
    usize::try_from(step >> shift).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_is_the_highest_of_its_steps() {
        let value = |step: i64| Bytes(step * 7919 % 10_007);
        let mut series = StepSeries::new(1024);
        (0..5000).for_each(|step| series.add(2, Step(step), Some(value(step))));
        assert_eq!(series.steps_per_bucket(), 8);
        let naive: Vec<_> =
            (0..625).map(|bucket| (0..8).map(|step| value(bucket * 8 + step)).max()).collect();
        assert_eq!(series.column(2), naive);
        assert_eq!(series.highest(0..3).column(0), naive);
        assert!(series.column(0).is_empty());
    }

    #[test]
    fn a_corrupt_step_costs_no_memory() {
        let mut series = StepSeries::new(1024);
        for step in [0, -1, i64::MAX] {
            series.add(0, Step(step), Some(Bytes(1)));
        }
        assert_eq!(series.column(0).len(), 1024);
        series.reach(Step(0), 0);
        assert_eq!(series.column(0), [Some(Bytes(1))]);
    }
}
