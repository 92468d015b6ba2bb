//! How a rank's host figures moved over one segment.

use std::collections::BTreeMap;

use memprof_format::tables::HostSampleRow;
use memprof_format::{Bytes, Step};

use super::trend::{Rise, Trend};

/// Beside persistent workers, those of each validation come and go without end.
const MAX_WORKERS: usize = 1024;

/// One set of workers, from its start to its end.
#[derive(Default)]
struct WorkerSet {
    started: Step,
    private: BTreeMap<i64, Trend>,
    parent: Trend,
}

/// How the private memory of each of a set of workers rose, and the parent's RSS meanwhile.
pub struct WorkerSetRise {
    pub workers: Vec<Rise>,
    pub parent: i64,
}

#[derive(Default)]
pub struct HostTrends {
    pub descriptors: Trend,
    /// What the process has mapped of shared memory, and what the node uses.
    pub shared: [Trend; 2],
    pub last: Option<HostSampleRow>,
    set: WorkerSet,
    worst_workers: Option<WorkerSetRise>,
}

impl HostTrends {
    pub fn add(&mut self, row: &HostSampleRow) {
        let [mapped, used] = &mut self.shared;
        let figures = [
            (&mut self.descriptors, row.process.open_descriptors),
            (mapped, row.process.shared_bytes.map(|bytes| bytes.0)),
            (used, row.shm_used_bytes.map(|bytes| bytes.0)),
        ];
        for (trend, value) in figures {
            if let Some(value) = value {
                trend.add(row.step, value);
            }
        }
        if self.set.private.len() > MAX_WORKERS
            || !row.workers.iter().any(|worker| self.set.private.contains_key(&worker.pid))
        {
            self.end_worker_set();
            self.set.started = row.step;
        }
        // Until each has made a few batches, a worker is still loading its libraries.
        let count = i64::try_from(row.workers.len()).unwrap_or(0);
        let settled = row.step.0.saturating_sub(self.set.started.0) >= 2 * count;
        for worker in &row.workers {
            let trend = self.set.private.entry(worker.pid).or_default();
            worker
                .private_bytes
                .filter(|_| settled)
                .into_iter()
                .for_each(|bytes| trend.add(row.step, bytes.0));
        }
        if let Some(rss) = row.process.rss_bytes.filter(|_| settled && count > 0) {
            self.set.parent.add(row.step, rss.0);
        }
        // The list of workers is reused.
        let mut workers = self.last.take().map(|last| last.workers).unwrap_or_default();
        workers.clone_from(&row.workers);
        self.last = Some(HostSampleRow { process: row.process.clone(), workers, ..*row });
    }

    /// The set of workers that grew the most.
    pub fn worst_workers(&self) -> Option<&WorkerSetRise> {
        self.worst_workers.as_ref()
    }

    pub fn end_worker_set(&mut self) {
        let set = std::mem::take(&mut self.set);
        let workers: Vec<_> = set.private.values().filter_map(Trend::rise).collect();
        let weight = |workers: &[Rise]| workers.iter().map(|rise| Bytes(rise.steady)).sum::<Bytes>();
        if weight(&workers) > self.worst_workers.as_ref().map_or(Bytes::ZERO, |worst| weight(&worst.workers))
        {
            self.worst_workers =
                Some(WorkerSetRise { workers, parent: set.parent.rise().map_or(0, |rise| rise.total) });
        }
    }

    /// What the cgroup would still give, counting none of the page cache against it.
    pub fn cgroup_room(&self) -> Option<Bytes> {
        let last = self.last.as_ref()?;
        let processes = last.workers.iter().chain([&last.process]);
        let used: Bytes = processes.filter_map(|process| process.pss_bytes.or(process.rss_bytes)).sum();
        Some((last.cgroup_limit_bytes? - used).max(Bytes::ZERO))
    }
}
