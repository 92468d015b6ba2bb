//! Keeps the highest of each host figure, and sums the ranks of each node.

use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::{HostSampleRow, ProcessMemory};

use crate::model::{HostMemory, NodeReport, NodeUse, RankReport};

/// A rank outlives a worker that was killed by a sample or two, and those show the memory as free again.
const LAST_USES: usize = 5;

/// The PSS of the rank and its workers together.
#[inline]
pub fn total_bytes(row: &HostSampleRow) -> Option<Bytes> {
    Some(row.process.pss_bytes.or(row.process.rss_bytes)? + weight(&row.workers))
}

#[inline]
fn weight(workers: &[ProcessMemory]) -> Bytes {
    workers.iter().filter_map(|worker| worker.pss_bytes.or(worker.rss_bytes)).sum()
}

pub fn nodes(ranks: &[RankReport]) -> Vec<NodeReport> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        hosts.entry(&rank.host).or_default().push(rank);
    }
    let nodes = hosts.into_iter().map(|(host, ranks)| {
        let memories = ranks.iter().map(|rank| rank.host_memory.as_ref());
        let limits =
            memories.clone().flatten().flat_map(|memory| [memory.cgroup_limit_bytes, memory.machine_bytes]);
        NodeReport {
            host: host.clone(),
            ranks: ranks.iter().map(|rank| rank.rank).collect(),
            total_bytes: memories.map(|memory| memory?.total_bytes).sum(),
            limit_bytes: limits.flatten().min(),
        }
    });
    nodes.collect()
}

pub fn add(most: &mut HostMemory, row: &HostSampleRow) {
    let (high, now, total) = (&mut most.process, &row.process, total_bytes(row));
    high.pid = now.pid;
    for (high, now) in [
        (&mut high.rss_bytes, now.rss_bytes),
        (&mut high.pss_bytes, now.pss_bytes),
        (&mut high.private_bytes, now.private_bytes),
        (&mut high.shared_bytes, now.shared_bytes),
        (&mut most.pinned_bytes, row.pinned_bytes),
        (&mut most.shm_used_bytes, row.shm_used_bytes),
        (&mut most.cgroup_used_bytes, row.cgroup_used_bytes),
        (&mut most.total_bytes, total),
    ] {
        if now > *high {
            *high = now;
        }
    }
    high.open_descriptors = high.open_descriptors.max(now.open_descriptors);
    most.descriptor_limit = row.descriptor_limit;
    most.shm_limit_bytes = row.shm_limit_bytes;
    most.cgroup_limit_bytes = row.cgroup_limit_bytes;
    most.machine_bytes = row.machine_bytes;
    most.first_total_bytes = most.first_total_bytes.or(total);
    most.last_uses.extend(NodeUse::of(row));
    if most.last_uses.len() > LAST_USES {
        most.last_uses.pop_front();
    }
    if weight(&row.workers) > weight(&most.workers) {
        most.workers.clone_from(&row.workers);
    }
}
