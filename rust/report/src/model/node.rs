//! The report's part on a machine's host memory, which all of its ranks and their workers share.

use memprof_format::tables::HostSampleRow;
use memprof_format::{Bytes, Micros, Rank};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct NodeReport {
    pub host: Option<String>,
    pub ranks: Vec<Rank>,
    /// The sum of its ranks' `total_bytes`. Those need not be from the same instant.
    pub total_bytes: Option<Bytes>,
    /// The cgroup's limit, or the machine's memory if that is less.
    pub limit_bytes: Option<Bytes>,
}

/// How near a node was to its limit at one sample. The page cache is not counted as used.
#[derive(Clone, Copy, Debug)]
pub struct NodeUse {
    pub time: Micros,
    pub used: Bytes,
    pub limit: Bytes,
    pub is_cgroup: bool,
}

impl NodeUse {
    /// Of the cgroup and the machine, the one with less room.
    #[inline]
    pub fn of(sample: &HostSampleRow) -> Option<Self> {
        let time = sample.time_us;
        let cgroup = sample.cgroup_held_bytes.zip(sample.cgroup_limit_bytes);
        let machine = sample.available_bytes.zip(sample.machine_bytes);
        let cgroup = cgroup.map(|(used, limit)| Self { time, used, limit, is_cgroup: true });
        let machine = machine.map(|(room, limit)| Self { time, used: limit - room, limit, is_cgroup: false });
        cgroup.into_iter().chain(machine).min_by_key(|each| each.room())
    }

    pub fn room(self) -> Bytes {
        (self.limit - self.used).max(Bytes::ZERO)
    }
}
