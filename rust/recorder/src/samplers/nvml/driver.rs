//! Asks NVML for one GPU's figures. Whatever it refuses is null, with a note that says why.

use std::collections::BTreeSet;
use std::path::Path;

use memprof_format::tables::{GpuProcess, GpuRow, GpuSampleRow};
use memprof_format::{Bytes, Micros, Step};
use nvml_wrapper::enum_wrappers::device::PcieUtilCounter;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

/// Loads NVML, or says in plain words why there is none.
pub fn open(library: Option<&Path>) -> Result<Nvml, String> {
    let mut builder = Nvml::builder();
    if let Some(library) = library {
        builder.lib_path(library.as_os_str());
    }
    builder.init().map_err(|error| match (error, library) {
        (NvmlError::LibloadingError(_), Some(library)) => {
            format!("{} could not be loaded", library.display())
        }
        (NvmlError::LibloadingError(_), None) => "no NVIDIA driver is installed".to_owned(),
        (error, _) => format!("NVML did not start: {error}"),
    })
}

/// Remembers which refusals have been noted, so that each is noted once.
#[derive(Default)]
pub struct Refusals {
    seen: BTreeSet<String>,
    /// Each with whether a GPU has failed, as against merely lacking a feature.
    pub new: Vec<(String, bool)>,
}

impl Refusals {
    fn or_note<T>(&mut self, what: &str, result: Result<T, NvmlError>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let message = format!("NVML gave no {what}: {error}");
        if self.seen.insert(message.clone()) {
            self.new.push((message, matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired)));
        }
        None
    }
}

type List<'a> = fn(&Device<'a>) -> Result<Vec<ProcessInfo>, NvmlError>;

pub struct NvmlGpu<'a> {
    device: Device<'a>,
    pub row: GpuRow,
}

impl<'a> NvmlGpu<'a> {
    /// Every GPU of the node, whatever `CUDA_VISIBLE_DEVICES` says.
    pub fn all(nvml: &'a Nvml, refusals: &mut Refusals) -> Vec<Self> {
        let count = refusals.or_note("count of GPUs", nvml.device_count()).unwrap_or(0);
        let gpus = (0..count).filter_map(|index| {
            let found = nvml.device_by_index(index).and_then(|device| Ok((device.uuid()?, device)));
            let (uuid, device) = refusals.or_note(&format!("handle for GPU {index}"), found)?;
            Some(Self::new(device, uuid.trim_start_matches("GPU-"), i32::try_from(index).ok()))
        });
        gpus.collect()
    }

    /// A MIG instance, which has a UUID but no index.
    pub fn instance(nvml: &'a Nvml, uuid: &str, refusals: &mut Refusals) -> Option<Self> {
        let device = refusals
            .or_note(&format!("GPU with the UUID {uuid}"), nvml.device_by_uuid(format!("MIG-{uuid}")));
        Some(Self::new(device?, uuid, None))
    }

    fn new(device: Device<'a>, uuid: &str, index: Option<i32>) -> Self {
        Self { row: GpuRow { uuid: uuid.to_owned(), index, name: device.name().ok() }, device }
    }

    /// Each direction of PCIe takes 20 ms to measure, so it is only read `with_pcie`.
    pub fn sample(&self, with_pcie: bool, refusals: &mut Refusals) -> GpuSampleRow {
        let memory =
            self.device.memory_info().map(|info| ([info.total, info.used, info.free], Some(info.reserved)));
        let memory =
            refusals.or_note("memory figures", memory.or_else(|error| self.memory_v1().map_err(|_| error)));
        // A board that shares the host's memory may answer with zeros, in the place of a refusal.
        let memory = memory.filter(|([total, ..], _)| *total > 0);
        let processes = self.processes(refusals);
        let utilization = refusals.or_note("utilization", self.device.utilization_rates());
        let time_us = Micros::now();
        let [pcie_in, pcie_out] = [PcieUtilCounter::Receive, PcieUtilCounter::Send].map(|counter| {
            let kilobytes =
                with_pcie.then(|| refusals.or_note("PCIe throughput", self.device.pcie_throughput(counter)));
            kilobytes.flatten().map(|kilobytes| Bytes(i64::from(kilobytes) * 1024))
        });
        GpuSampleRow {
            time_us,
            step: Step::default(),
            pcie_in_bytes_per_s: pcie_in,
            pcie_out_bytes_per_s: pcie_out,
            uuid: self.row.uuid.clone(),
            total_bytes: memory.map(|([total, ..], _)| total.into()),
            used_bytes: memory.map(|([_, used, _], _)| used.into()),
            free_bytes: memory.map(|([.., free], _)| free.into()),
            driver_reserved_bytes: memory.and_then(|(_, reserved)| reserved).map(Bytes::from),
            gpu_utilization: utilization.as_ref().and_then(|rates| rates.gpu.try_into().ok()),
            memory_utilization: utilization.as_ref().and_then(|rates| rates.memory.try_into().ok()),
            processes,
        }
    }

    /// NVML has one list of the processes that compute, and one of those that draw. A process that does both is in
    /// each, with all of its memory.
    fn processes(&self, refusals: &mut Refusals) -> Option<Vec<GpuProcess>> {
        let process = |process: &ProcessInfo, graphics| GpuProcess {
            pid: process.pid.into(),
            used_bytes: match process.used_gpu_memory {
                // Some containers report zero for every process, though a context is never free.
                UsedGpuMemory::Used(0) | UsedGpuMemory::Unavailable => None,
                UsedGpuMemory::Used(bytes) => Some(bytes.into()),
            },
            graphics: Some(graphics),
        };
        let computing = self.listed(Device::running_compute_processes_v2, Device::running_compute_processes);
        let computing = refusals.or_note("list of processes", computing)?;
        // Without this list, their memory is the remainder that the ledger shows anyway.
        let drawing = self
            .listed(Device::running_graphics_processes_v2, Device::running_graphics_processes)
            .unwrap_or_default();
        let drawing = drawing.iter().filter(|one| computing.iter().all(|other| other.pid != one.pid));
        let computing = computing.iter().map(|each| process(each, false));
        Some(computing.chain(drawing.map(|each| process(each, true))).collect())
    }

    /// Version 2 of those calls has entries of 24 bytes in every driver. Version 3 has the same ones, except that
    /// drivers 535.43 to 535.86 write 32 bytes, past the end of the buffer. So it is only for a driver without 2.
    fn listed(&self, second: List<'a>, third: List<'a>) -> Result<Vec<ProcessInfo>, NvmlError> {
        match second(&self.device) {
            Err(NvmlError::FailedToLoadSymbol(_)) => third(&self.device),
            found => found,
        }
    }

    /// The call of drivers before 510 and of WSL, which nvml-wrapper does not offer.
    #[allow(unsafe_code)]
    fn memory_v1(&self) -> Result<([u64; 3], Option<u64>), NvmlError> {
        let query = nvml_sym(self.device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
        // SAFETY: the handle lives as long as `self`, and the struct is three integers, for which
        // zeros are valid, that NVML fills in.
        let info = unsafe {
            let mut info = std::mem::zeroed();
            nvml_try(query(self.device.handle(), &raw mut info))?;
            info
        };
        Ok(([info.total, info.used, info.free], None))
    }
}
