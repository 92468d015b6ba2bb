//! What NVIDIA's driver said. A figure that it would not give is null, and a note says why.

use arrow_array::Array;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::{Bytes, Micros, Step, Table};

/// A GPU of the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuRow {
    /// Without NVML's `GPU-` or `MIG-` prefix.
    pub uuid: String,
    /// nvidia-smi's number for it, which need not be CUDA's. A MIG instance has none.
    pub index: Option<i32>,
    pub name: Option<String>,
}

impl Table for GpuRow {
    const NAME: &'static str = "gpus";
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

impl GpuSampleRow {
    /// What the listed processes hold together. `None` if none of them has a size.
    pub fn listed_bytes(&self) -> Option<Bytes> {
        self.processes.iter().flatten().filter_map(|process| process.used_bytes).reduce(|a, b| a + b)
    }
}

impl Table for GpuSampleRow {
    const NAME: &'static str = "gpu_samples";
    const DROPPABLE: bool = true;

    fn read_columns(batch: Columns<'_>, mut visit: impl FnMut(&Self)) -> Option<()> {
        let (time, step, uuid) = (batch.numbers("time_us")?, batch.numbers("step")?, batch.text("uuid")?);
        let (total, used) = (batch.nullable("total_bytes")?, batch.nullable("used_bytes")?);
        let (free, reserved) = (batch.nullable("free_bytes")?, batch.nullable("driver_reserved_bytes")?);
        let busy = batch.small("gpu_utilization")?.iter().zip(batch.small("memory_utilization")?);
        let pcie = (batch.nullable("pcie_in_bytes_per_s")?, batch.nullable("pcie_out_bytes_per_s")?);
        let processes = batch.lists("processes")?;
        let (pid, held) = (processes.items.numbers("pid")?, processes.items.nullable("used_bytes")?);
        let graphics = processes.items.optional_flags("graphics")?;
        let process = |item: usize| GpuProcess {
            pid: pid[item],
            used_bytes: held.bytes(item),
            graphics: graphics.filter(|flags| flags.is_valid(item)).map(|flags| flags.value(item)),
        };
        // Each row takes over the buffers of the one before.
        let mut sample = Self::default();
        for (row, (gpu_utilization, memory_utilization)) in busy.enumerate() {
            let mut list = sample.processes.unwrap_or_default();
            list.clear();
            uuid.value(row).clone_into(&mut sample.uuid);
            sample = Self {
                time_us: Micros(time[row]),
                step: Step(step[row]),
                uuid: sample.uuid,
                total_bytes: total.bytes(row),
                used_bytes: used.bytes(row),
                free_bytes: free.bytes(row),
                driver_reserved_bytes: reserved.bytes(row),
                gpu_utilization,
                memory_utilization,
                pcie_in_bytes_per_s: pcie.0.bytes(row),
                pcie_out_bytes_per_s: pcie.1.bytes(row),
                processes: processes.get(row).map(|items| {
                    list.extend(items.map(process));
                    list
                }),
            };
            visit(&sample);
        }
        Some(())
    }
}

/// A process with a context on the GPU. In a container, `pid` may be the host's number for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: i64,
    pub used_bytes: Option<Bytes>,
    /// It only draws, as a desktop or a renderer does, and has no CUDA context. Recordings that predate the column
    /// have null, and list no such process.
    pub graphics: Option<bool>,
}
