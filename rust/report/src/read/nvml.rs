//! Folds a rank's NVML samples, and pairs them with the statistics that torch's allocator had meanwhile.

use std::collections::{BTreeMap, VecDeque};

use memprof_format::tables::{AllocatorRow, GpuRow, GpuSampleRow, NcclRow};
use memprof_format::{Device, Micros, SegmentReader};

use super::SampleObserver;
use super::device::DeviceFold;
use super::ledger::{GpuReading, TorchStats};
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
    fn describe(&mut self, row: GpuRow) {
        self.row = Some(row);
    }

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
        let mut statistics = read_statistics(segment, devices);
        segment.scan(|row: GpuRow| self.gpus.entry(row.uuid.clone()).or_default().describe(row));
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

/// The statistics that name an NVML sample, by its time. Both tables are in order of time, so a queue pairs them.
type Unpaired = VecDeque<(Micros, TorchStats)>;

/// One of the rank's own GPUs, while a segment's samples are read.
struct OwnGpu<'a> {
    device: Device,
    fold: &'a mut DeviceFold,
    unpaired: Unpaired,
    fullest: Option<GpuReading>,
}

/// Also gives each device the highest of its statistics.
fn read_statistics(
    segment: &SegmentReader,
    devices: &mut BTreeMap<Device, DeviceFold>,
) -> BTreeMap<Device, Unpaired> {
    let mut read = Vec::<(AllocatorRow, Unpaired)>::new();
    segment.scan_borrowed(|row: &AllocatorRow| {
        let index = read.iter().position(|(most, _)| most.device == row.device).unwrap_or_else(|| {
            read.push((row.clone(), Unpaired::new()));
            read.len() - 1
        });
        let (most, unpaired) = &mut read[index];
        most.peak_reserved_bytes = most.peak_reserved_bytes.max(row.peak_reserved_bytes);
        most.inactive_split_bytes = most.inactive_split_bytes.max(row.inactive_split_bytes);
        (most.retries, most.ooms) = (most.retries.max(row.retries), most.ooms.max(row.ooms));
        if let Some(time) = row.sample_time_us {
            unpaired.push_back((time, TorchStats::from(row)));
        }
    });
    for (most, _) in &read {
        devices.entry(most.device).or_default().add_allocator(most);
    }
    read.into_iter().map(|(most, unpaired)| (most.device, unpaired)).collect()
}

/// Takes the statistics that go with the sample of time `sampled`, and drops earlier ones, whose samples
/// were lost.
#[inline]
fn take_for(rows: &mut Unpaired, sampled: Micros) -> Option<TorchStats> {
    while rows.front()?.0 < sampled {
        rows.pop_front();
    }
    rows.front().filter(|(time, _)| *time == sampled)?;
    rows.pop_front().map(|(_, torch)| torch)
}
