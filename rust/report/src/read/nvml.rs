//! Folds a segment's NVML samples, and pairs them with the readings of torch's allocator.

use std::collections::{BTreeMap, VecDeque};

use memprof_format::tables::{AllocatorRow, GpuRow, GpuSampleRow};
use memprof_format::{Device, Micros, SegmentReader, Step};

use super::ledger::{GpuReading, TorchStats};
use super::rank::RankFold;
use crate::evidence::SegmentFacts;

/// Until then, a library is still loading its kernels.
const SETTLED: Step = Step(2);

impl RankFold {
    pub(super) fn add_gpus(
        &mut self,
        segment: &SegmentReader,
        pid: Option<i64>,
        evidence: &mut SegmentFacts,
    ) {
        // A device's readings name its samples in their order.
        let mut paired = BTreeMap::<Device, VecDeque<(Micros, TorchStats)>>::new();
        segment.scan(|row: AllocatorRow| {
            self.device(row.device).add_allocator(&row);
            if let Some(time) = row.sample_time_us {
                paired.entry(row.device).or_default().push_back((time, TorchStats::from(&row)));
            }
        });
        segment.scan(|row: GpuRow| self.gpus.entry(row.uuid.clone()).or_default().describe(row));
        let mut reading = GpuReading::default();
        segment.scan_borrowed(|sample: &GpuSampleRow| {
            for (&device, fold) in
                self.devices.iter_mut().filter(|(_, fold)| fold.uuid() == Some(&sample.uuid))
            {
                fold.movement.add_sample(segment.number, sample);
                let (last, outside) = evidence.gpus.entry(device).or_default();
                last.used_bytes = sample.used_bytes;
                last.processes.clone_from(&sample.processes);
                let torch = paired.get_mut(&device).and_then(|rows| take_for(rows, sample.time_us));
                if torch.and_then(|torch| reading.set(torch, sample, pid)).is_none() {
                    continue;
                }
                if let Some(bytes) = reading.outside_torch().filter(|_| sample.step >= SETTLED) {
                    outside.add(sample.step, bytes.0);
                }
                if self.readings.get(&device).is_none_or(|best| reading.is_as_full_as(best)) {
                    std::mem::swap(self.readings.entry(device).or_default(), &mut reading);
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
fn take_for(rows: &mut VecDeque<(Micros, TorchStats)>, sampled: Micros) -> Option<TorchStats> {
    while rows.front()?.0 < sampled {
        rows.pop_front();
    }
    rows.front().filter(|(time, _)| *time == sampled)?;
    rows.pop_front().map(|(_, torch)| torch)
}
