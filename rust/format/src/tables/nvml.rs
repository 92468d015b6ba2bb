//! What NVIDIA's driver said. A figure that it would not give is null, and a note says why.

use serde::{Deserialize, Serialize};

use crate::columns::struct_column;
use crate::{Bytes, Micros, Step};

/// A GPU of the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuRow {
    /// Without NVML's `GPU-` or `MIG-` prefix.
    pub uuid: String,
    /// nvidia-smi's number for it, which need not be CUDA's. A MIG instance has none.
    pub index: Option<i32>,
    pub name: Option<String>,
}

/// One reading of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuSampleRow {
    pub time_us: Micros,
    /// The step that the sampling rank was in.
    pub step: Step,
    pub uuid: String,
    pub total_bytes: Option<Bytes>,
    /// nvidia-smi's figure.
    pub used_bytes: Option<Bytes>,
    pub free_bytes: Option<Bytes>,
    /// Null with drivers older than 510, which count it in `used_bytes`.
    pub driver_reserved_bytes: Option<Bytes>,
    /// The percentage of recent time in which a kernel was running.
    pub gpu_utilization: Option<i32>,
    /// The percentage of recent time in which device memory was being read or written.
    pub memory_utilization: Option<i32>,
    /// Bytes a second over 20 ms, into the GPU and out of it. Only read for the rank's own GPUs.
    pub pcie_in_bytes_per_s: Option<Bytes>,
    pub pcie_out_bytes_per_s: Option<Bytes>,
    pub processes: Option<Vec<GpuProcess>>,
}

struct_column!(
    GpuSampleRow: time_us, step, uuid, total_bytes, used_bytes, free_bytes, driver_reserved_bytes,
    gpu_utilization, memory_utilization, pcie_in_bytes_per_s, pcie_out_bytes_per_s, processes
);

impl GpuSampleRow {
    /// What the listed processes hold together. `None` if none of them has a size.
    pub fn listed_bytes(&self) -> Option<Bytes> {
        self.processes.iter().flatten().filter_map(|process| process.used_bytes).reduce(|a, b| a + b)
    }
}

/// A process with a context on the GPU. In a container, `pid` may be the host's number for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: i64,
    pub used_bytes: Option<Bytes>,
    /// It only draws, as a desktop or a renderer does, and has no CUDA context. Recordings that predate the column
    /// have null, and list no such process.
    pub graphics: Option<bool>,
}

struct_column!(GpuProcess: pid, used_bytes, graphics);
