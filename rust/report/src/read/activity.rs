//! Averages a GPU's samples over ranges of steps, in bounded memory however long the run is.

use std::collections::BTreeMap;

use memprof_format::tables::GpuSampleRow;
use memprof_format::{Bytes, Step};

use super::mean::Mean;
use crate::model::Activity;

const MAX_RANGES: usize = 12;

#[derive(Clone, Copy)]
struct StepRange {
    steps: (Step, Step),
    /// In the order of [`Activity`]'s figures.
    means: [Mean; 4],
}

#[derive(Default)]
pub struct ActivityFold {
    /// Each range is `1 << width` steps wide.
    width: u32,
    ranges: BTreeMap<i64, StepRange>,
    pub samples: u64,
}

impl ActivityFold {
    pub fn add(&mut self, sample: &GpuSampleRow) {
        let mut means = [Mean::default(); 4];
        means[0].add(sample.gpu_utilization);
        means[1].add(sample.memory_utilization);
        means[2].add(sample.pcie_in_bytes_per_s.map(|bytes| bytes.0));
        means[3].add(sample.pcie_out_bytes_per_s.map(|bytes| bytes.0));
        self.samples += 1;
        self.insert(StepRange { steps: (sample.step, sample.step), means });
        while self.ranges.len() > MAX_RANGES {
            self.width += 1;
            for range in std::mem::take(&mut self.ranges).into_values() {
                self.insert(range);
            }
        }
    }

    #[inline]
    fn insert(&mut self, new: StepRange) {
        let range = self
            .ranges
            .entry(new.steps.0.0 >> self.width)
            .or_insert(StepRange { means: Default::default(), ..new });
        range.steps = (range.steps.0.min(new.steps.0), range.steps.1.max(new.steps.1));
        range.means.iter_mut().zip(new.means).for_each(|(mean, new)| mean.merge(new));
    }

    pub fn finish(self) -> Vec<Activity> {
        #[allow(clippy::cast_possible_truncation, reason = "a mean of sizes is a size")]
        let size = |mean: Mean| mean.value().map(|bytes| Bytes(bytes as i64));
        let activity = |StepRange { steps, means: [busy, memory_busy, inward, outward] }| Activity {
            first_step: steps.0,
            last_step: steps.1,
            gpu_utilization: busy.value(),
            memory_utilization: memory_busy.value(),
            pcie_in_bytes_per_s: size(inward),
            pcie_out_bytes_per_s: size(outward),
        };
        self.ranges.into_values().map(activity).collect()
    }
}
