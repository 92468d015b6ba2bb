//! What the operating system said of the rank's process. A figure that it would not give is null.

use serde::{Deserialize, Serialize};

use crate::columns::struct_column;
use crate::{Bytes, Micros, Step};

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

struct_column!(
    HostSampleRow: time_us, step, process, workers, pinned_bytes, descriptor_limit, shm_used_bytes,
    shm_limit_bytes, cgroup_used_bytes, cgroup_limit_bytes, cgroup_held_bytes, machine_bytes, available_bytes
);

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

struct_column!(ProcessMemory: pid, rss_bytes, pss_bytes, private_bytes, shared_bytes, open_descriptors);
