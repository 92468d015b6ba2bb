//! Folds a segment's NVML samples, and pairs them with the readings of torch's allocator.

use std::collections::{BTreeMap, VecDeque};

use memprof_format::tables::{AllocatorRow, GpuRow, GpuSampleRow};
use memprof_format::{Device, SegmentReader, Step};

use super::Fold;
use crate::evidence::Evidence;
use crate::ledger::Reading;

/// Until then, a library is still loading its kernels.
const SETTLED: Step = Step(2);

impl Fold {
    pub(super) fn add_gpus(&mut self, segment: &SegmentReader, pid: Option<i64>, evidence: &mut Evidence) {
        // A device's readings name its samples in their order.
        let mut paired = BTreeMap::<Device, VecDeque<AllocatorRow>>::new();
        segment.scan(|row: AllocatorRow| {
            self.device(row.device).add_allocator(&row);
            if row.sample_time_us.is_some() {
                paired.entry(row.device).or_default().push_back(row);
            }
        });
        segment.scan(|row: GpuRow| self.gpus.entry(row.uuid.clone()).or_default().describe(row));
        segment.scan(|sample: GpuSampleRow| {
            for (&device, fold) in
                self.devices.iter_mut().filter(|(_, fold)| fold.uuid() == Some(&sample.uuid))
            {
                fold.movement.add_sample(segment.number, &sample);
                let (last, outside) = evidence.gpus.entry(device).or_default();
                last.used_bytes = sample.used_bytes;
                last.processes.clone_from(&sample.processes);
                let row = paired.get_mut(&device).and_then(|rows| take_for(rows, &sample));
                let Some(reading) = row.and_then(|row| Reading::new(row, &sample, pid)) else { continue };
                if let Some(bytes) = reading.outside_torch().filter(|_| sample.step >= SETTLED) {
                    outside.add(sample.step, bytes.0);
                }
                if self.readings.get(&device).is_none_or(|best| reading.is_as_full_as(best)) {
                    self.readings.insert(device, reading);
                }
            }
            match self.gpus.get_mut(&sample.uuid) {
                Some(gpu) => gpu.add(sample),
                None => self.gpus.entry(sample.uuid.clone()).or_default().add(sample),
            }
        });
    }
}

/// Passes over the readings whose samples were lost.
fn take_for(rows: &mut VecDeque<AllocatorRow>, sample: &GpuSampleRow) -> Option<AllocatorRow> {
    while rows.front()?.sample_time_us < Some(sample.time_us) {
        rows.pop_front();
    }
    rows.front().filter(|row| row.sample_time_us == Some(sample.time_us))?;
    rows.pop_front()
}
