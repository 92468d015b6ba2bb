//! Folds a rank's NVML samples, and pairs them with the statistics that torch's allocator had meanwhile.

use std::collections::{BTreeMap, VecDeque};

use memprof_format::tables::{AllocatorRow, GpuRow, GpuSampleRow, NcclRow};
use memprof_format::{Device, Micros, SegmentReader};

use super::SampleObserver;
use super::device::DeviceFold;
use super::ledger::GpuReading;
use super::mean::Mean;

/// The samples of one GPU.
#[derive(Default)]
pub struct GpuFold {
    pub row: Option<GpuRow>,
    pub fullest: Option<GpuSampleRow>,
    pub busy: Mean,
    pub memory_busy: Mean,
}

impl GpuFold {
    fn add(&mut self, sample: &GpuSampleRow) {
        self.busy.add(sample.gpu_utilization);
        self.memory_busy.add(sample.memory_utilization);
        self.keep_if_fuller(sample);
    }

    fn keep_if_fuller(&mut self, sample: &GpuSampleRow) {
        let fullness = |sample: &GpuSampleRow| sample.used_bytes.or_else(|| sample.listed_bytes());
        if self.fullest.as_ref().is_none_or(|fullest| fullness(sample) >= fullness(fullest)) {
            // Most samples of a steady job tie, so the list's buffer is reused. The UUID is not copied
            // either, since the fold is kept under it.
            let mut processes = self.fullest.take().and_then(|fullest| fullest.processes);
            processes.clone_from(&sample.processes);
            self.fullest = Some(GpuSampleRow { uuid: String::new(), processes, ..*sample });
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.row = self.row.take().or(other.row);
        self.busy.merge(other.busy);
        self.memory_busy.merge(other.memory_busy);
        if let Some(sample) = &other.fullest {
            self.keep_if_fuller(sample);
        }
    }
}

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
        let mut statistics = BTreeMap::<Device, Unpaired>::new();
        segment.scan_borrowed(|row: &AllocatorRow| {
            devices.entry(row.device).or_default().add_allocator(row);
            if row.sample_time_us.is_some() {
                statistics.entry(row.device).or_default().push_back(*row);
            }
        });
        for row in segment.rows::<GpuRow>() {
            let gpu = self.gpus.entry(row.uuid.clone()).or_default();
            gpu.row = Some(row);
        }
        // A rank has a handful of GPUs and thousands of samples, so all that goes by GPU is looked up here.
        let own =
            devices.iter_mut().filter(|(_, fold)| fold.uuid().is_some()).map(|(&device, fold)| OwnGpu {
                device,
                fold,
                unpaired: statistics.remove(&device).unwrap_or_default(),
                fullest: self.readings.remove(&device),
            });
        let (mut own, mut all): (Vec<_>, Vec<_>) =
            (own.collect(), std::mem::take(&mut self.gpus).into_iter().collect());
        let (mut reading, nccl) = (GpuReading::default(), segment.rows::<NcclRow>());
        segment.scan_borrowed(|sample: &GpuSampleRow| {
            for gpu in own.iter_mut().filter(|gpu| gpu.fold.uuid() == Some(&sample.uuid)) {
                gpu.fold.movement.add_sample(segment.number, sample);
                let torch = take_for(&mut gpu.unpaired, sample.time_us);
                let paired = torch.and_then(|torch| reading.set(torch, sample, pid)).is_some();
                observer.gpu(gpu.device, sample, paired.then(|| reading.outside_torch()).flatten());
                if paired && gpu.fullest.as_ref().is_none_or(|best| reading.is_as_full_as(best)) {
                    let known = nccl.iter().rfind(|row| row.device == gpu.device && row.step <= sample.step);
                    reading.nccl = known.map(|row| row.bytes);
                    std::mem::swap(gpu.fullest.get_or_insert_default(), &mut reading);
                }
            }
            let index = all.iter().position(|(uuid, _)| *uuid == sample.uuid).unwrap_or_else(|| {
                all.push((sample.uuid.clone(), GpuFold::default()));
                all.len() - 1
            });
            all[index].1.add(sample);
        });
        self.gpus.extend(all);
        self.readings.extend(own.into_iter().filter_map(|gpu| Some((gpu.device, gpu.fullest?))));
    }
}

/// The statistics that name an NVML sample. Both tables are in order of time, so a queue pairs them.
type Unpaired = VecDeque<AllocatorRow>;

/// One of the rank's own GPUs, while a segment's samples are read.
struct OwnGpu<'a> {
    device: Device,
    fold: &'a mut DeviceFold,
    unpaired: Unpaired,
    fullest: Option<GpuReading>,
}

/// Takes the statistics that go with the sample of time `sampled`, and drops earlier ones, whose samples
/// were lost.
#[inline]
fn take_for(rows: &mut Unpaired, sampled: Micros) -> Option<AllocatorRow> {
    while rows.front()?.sample_time_us < Some(sampled) {
        rows.pop_front();
    }
    rows.front().filter(|row| row.sample_time_us == Some(sampled))?;
    rows.pop_front()
}
