//! What the operating system said of the rank's process. A figure that it would not give is null.

use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::{Bytes, Micros, Step, Table};

/// One reading of the rank and its data loader's workers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostSampleRow {
    pub time_us: Micros,
    pub step: Step,
    pub process: ProcessMemory,
    pub workers: Vec<ProcessMemory>,
    /// Held by torch's allocator of page-locked memory, in use or cached.
    pub pinned_bytes: Option<Bytes>,
    pub descriptor_limit: Option<i64>,
    /// Of `/dev/shm`, through which workers send their batches. The whole node shares it.
    pub shm_used_bytes: Option<Bytes>,
    pub shm_limit_bytes: Option<Bytes>,
    /// Of the tightest cgroup around the process, page cache included. Null where none has a limit.
    pub cgroup_used_bytes: Option<Bytes>,
    pub cgroup_limit_bytes: Option<Bytes>,
    /// What all of that cgroup's processes hold, without the page cache, which the kernel can take back.
    pub cgroup_held_bytes: Option<Bytes>,
    /// The machine's memory, and how much of it the kernel could still give out.
    pub machine_bytes: Option<Bytes>,
    pub available_bytes: Option<Bytes>,
}

impl Table for HostSampleRow {
    const NAME: &'static str = "host_samples";
    const DROPPABLE: bool = true;

    fn read_columns(batch: Columns<'_>, mut visit: impl FnMut(&Self)) -> Option<()> {
        let (time, step) = (batch.numbers("time_us")?, batch.numbers("step")?);
        let workers = batch.lists("workers").filter(|workers| !workers.has_nulls())?;
        let (process, worker) = (processes(batch.members("process")?)?, processes(workers.items)?);
        let (pinned, descriptors) = (batch.nullable("pinned_bytes")?, batch.nullable("descriptor_limit")?);
        let shm = (batch.nullable("shm_used_bytes")?, batch.nullable("shm_limit_bytes")?);
        let cgroup = (batch.nullable("cgroup_used_bytes")?, batch.nullable("cgroup_limit_bytes")?);
        // Older recordings lack these.
        let [held, machine, available] =
            ["cgroup_held_bytes", "machine_bytes", "available_bytes"].map(|name| batch.nullable(name));
        let mut list = Vec::new();
        for row in batch.rows() {
            list.clear();
            list.extend(workers.get(row).unwrap_or_default().map(&worker));
            let sample = Self {
                time_us: Micros(time[row]),
                step: Step(step[row]),
                process: process(row),
                workers: list,
                pinned_bytes: pinned.bytes(row),
                descriptor_limit: descriptors.get(row),
                shm_used_bytes: shm.0.bytes(row),
                shm_limit_bytes: shm.1.bytes(row),
                cgroup_used_bytes: cgroup.0.bytes(row),
                cgroup_limit_bytes: cgroup.1.bytes(row),
                cgroup_held_bytes: held.and_then(|column| column.bytes(row)),
                machine_bytes: machine.and_then(|column| column.bytes(row)),
                available_bytes: available.and_then(|column| column.bytes(row)),
            };
            visit(&sample);
            list = sample.workers;
        }
        Some(())
    }
}

fn processes(columns: Columns<'_>) -> Option<impl Fn(usize) -> ProcessMemory> {
    let (pid, descriptors) = (columns.numbers("pid")?, columns.nullable("open_descriptors")?);
    let (rss, pss) = (columns.nullable("rss_bytes")?, columns.nullable("pss_bytes")?);
    let (private, shared) = (columns.nullable("private_bytes")?, columns.nullable("shared_bytes")?);
    Some(move |row| ProcessMemory {
        pid: pid[row],
        rss_bytes: rss.bytes(row),
        pss_bytes: pss.bytes(row),
        private_bytes: private.bytes(row),
        shared_bytes: shared.bytes(row),
        open_descriptors: descriptors.get(row),
    })
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessMemory {
    pub pid: i64,
    pub rss_bytes: Option<Bytes>,
    /// RSS with each shared page divided among its processes, so that it can be summed.
    pub pss_bytes: Option<Bytes>,
    pub private_bytes: Option<Bytes>,
    /// The part of RSS that is mapped shared memory.
    pub shared_bytes: Option<Bytes>,
    pub open_descriptors: Option<i64>,
}
