//! Folds a rank's NVML samples, and pairs them with the statistics that torch's allocator had meanwhile.

use std::collections::{BTreeMap, VecDeque};

use memprof_format::tables::{AllocatorRow, GpuRow, GpuSampleRow, NcclRow};
use memprof_format::{Device, Micros, SegmentReader};

use super::SampleObserver;
use super::device::DeviceFold;
use super::gpus::GpuFold;
use super::ledger::{GpuReading, TorchStats};

#[derive(Default)]
pub struct NvmlFold {
    /// Every GPU of the node, by UUID.
    pub gpus: BTreeMap<String, GpuFold>,
    /// The fullest reading of each of the rank's own devices.
    pub readings: BTreeMap<Device, GpuReading>,
}

impl NvmlFold {
    /// `pid` is the process that wrote `segment`.
    pub fn add(
        &mut self,
        segment: &SegmentReader,
        pid: Option<i64>,
        devices: &mut BTreeMap<Device, DeviceFold>,
        observer: &mut impl SampleObserver,
    ) {
        // An allocator row names its sample by time. Both tables are in order of time, so a queue pairs them.
        let mut unpaired = BTreeMap::<Device, VecDeque<(Micros, TorchStats)>>::new();
        segment.scan(|row: AllocatorRow| {
            devices.entry(row.device).or_default().add_allocator(&row);
            if let Some(time) = row.sample_time_us {
                unpaired.entry(row.device).or_default().push_back((time, TorchStats::from(&row)));
            }
        });
        segment.scan(|row: GpuRow| self.gpus.entry(row.uuid.clone()).or_default().describe(row));
        let (mut reading, nccl) = (GpuReading::default(), segment.rows::<NcclRow>());
        segment.scan_borrowed(|sample: &GpuSampleRow| {
            for (&device, fold) in devices.iter_mut().filter(|(_, fold)| fold.uuid() == Some(&sample.uuid)) {
                fold.movement.add_sample(segment.number, sample);
                let torch = unpaired.get_mut(&device).and_then(|rows| take_for(rows, sample.time_us));
                let paired = torch.and_then(|torch| reading.set(torch, sample, pid)).is_some();
                observer.gpu(device, sample, paired.then(|| reading.outside_torch()).flatten());
                if paired && self.readings.get(&device).is_none_or(|best| reading.is_as_full_as(best)) {
                    let known = nccl.iter().rfind(|row| row.device == device && row.step <= sample.step);
                    reading.nccl = known.map(|row| row.bytes);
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

/// Takes the statistics that go with the sample of time `sampled`, and drops earlier ones, whose samples
/// were lost.
fn take_for(rows: &mut VecDeque<(Micros, TorchStats)>, sampled: Micros) -> Option<TorchStats> {
    while rows.front()?.0 < sampled {
        rows.pop_front();
    }
    rows.front().filter(|(time, _)| *time == sampled)?;
    rows.pop_front().map(|(_, torch)| torch)
}
