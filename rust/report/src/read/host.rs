//! Keeps the highest of each host figure.

use memprof_format::Bytes;
use memprof_format::tables::{HostSampleRow, ProcessMemory};

use crate::model::HostMemory;

pub fn add(most: &mut HostMemory, row: &HostSampleRow) {
    let (high, now) = (&mut most.process, &row.process);
    high.pid = now.pid;
    for (high, now) in [
        (&mut high.rss_bytes, now.rss_bytes),
        (&mut high.pss_bytes, now.pss_bytes),
        (&mut high.private_bytes, now.private_bytes),
        (&mut high.shared_bytes, now.shared_bytes),
        (&mut most.pinned_bytes, row.pinned_bytes),
        (&mut most.shm_used_bytes, row.shm_used_bytes),
        (&mut most.cgroup_used_bytes, row.cgroup_used_bytes),
    ] {
        *high = now.max(*high);
    }
    high.open_descriptors = high.open_descriptors.max(now.open_descriptors);
    most.descriptor_limit = row.descriptor_limit;
    most.shm_limit_bytes = row.shm_limit_bytes;
    most.cgroup_limit_bytes = row.cgroup_limit_bytes;
    let weight = |workers: &[ProcessMemory]| -> Bytes {
        workers.iter().filter_map(|worker| worker.pss_bytes.or(worker.rss_bytes)).sum()
    };
    if weight(&row.workers) > weight(&most.workers) {
        most.workers.clone_from(&row.workers);
    }
}
