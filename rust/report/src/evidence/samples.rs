//! Follows a segment's samples of the host and the GPUs as they are read, in bounded memory.

use std::collections::BTreeMap;

use memprof_format::tables::{FootprintRow, GpuProcess, GpuSampleRow, HostSampleRow};
use memprof_format::{Bytes, Device, Step};
use rustc_hash::FxHashMap;

use super::host::HostTrends;
use super::outside::Footprints;
use super::trend::Trend;
use crate::read::SampleObserver;

/// Before this step, libraries are still loading their kernels, which is no trend.
const KERNELS_LOADED: Step = Step(2);

#[derive(Default)]
pub struct SampleTrends {
    pub host: HostTrends,
    pub gpus: FxHashMap<Device, GpuTrend>,
    pub footprints: BTreeMap<Device, Footprints>,
}

#[derive(Default)]
pub struct GpuTrend {
    /// What the whole GPU had in use at the last sample, and by which processes.
    pub used_bytes: Option<Bytes>,
    pub processes: Vec<GpuProcess>,
    pub free_bytes: Option<Bytes>,
    /// What this process held outside torch's allocator.
    pub outside_torch: Trend,
}

impl SampleObserver for SampleTrends {
    fn host(&mut self, sample: &HostSampleRow) {
        self.host.add(sample);
    }

    fn footprint(&mut self, reading: &FootprintRow) {
        self.footprints.entry(reading.device).or_default().add(reading);
    }

    fn gpu(&mut self, device: Device, sample: &GpuSampleRow, outside_torch: Option<Bytes>) {
        let gpu = self.gpus.entry(device).or_default();
        (gpu.used_bytes, gpu.free_bytes) = (sample.used_bytes, sample.free_bytes);
        sample.processes.as_deref().unwrap_or_default().clone_into(&mut gpu.processes);
        if let Some(bytes) = outside_torch.filter(|_| sample.step >= KERNELS_LOADED) {
            gpu.outside_torch.add(sample.step, bytes.0);
        }
    }
}
