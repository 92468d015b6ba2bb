//! Puts together what the ranks saw of each GPU, matched by UUID. It needs every rank's process ids, to tell
//! ranks from other processes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::Rank;
use rustc_hash::FxHashMap;

use super::RankFacts;
use super::nvml::GpuFold;
use crate::model::{GpuReport, ProcessOnGpu, RankReport};

/// Which rank a process is. Process ids only mean something on their own host.
type Pids<'a> = FxHashMap<(Option<&'a str>, i64), Rank>;

/// Gives each rank's devices their ledgers, and returns the ranks with the GPUs of the whole run.
pub fn join(ranks: Vec<RankFacts>) -> (Vec<RankReport>, Vec<GpuReport>) {
    let (mut ranks, (seen, readings)): (Vec<_>, (Vec<_>, Vec<_>)) =
        ranks.into_iter().map(|rank| (rank.report, (rank.nvml.gpus, rank.nvml.readings))).unzip();
    let pids = ranks.iter().flat_map(|rank| {
        rank.stages.iter().filter_map(|stage| Some(((rank.host.as_deref(), stage.pid?), rank.rank)))
    });
    let pids: Pids<'_> = pids.collect();
    let gpus = by_uuid(&ranks, seen, &pids);
    let ledgers = ranks.iter().zip(&readings).flat_map(|(rank, readings)| {
        let is_rank = |pid| pids.contains_key(&(rank.host.as_deref(), pid));
        rank.devices.iter().map(move |device| Some(readings.get(&device.device)?.ledger(is_rank)))
    });
    let ledgers: Vec<_> = ledgers.collect();
    for (device, ledger) in ranks.iter_mut().flat_map(|rank| &mut rank.devices).zip(ledgers) {
        device.ledger = ledger;
    }
    (ranks, gpus)
}

/// `seen` has an entry for each of `ranks`. GPUs are sorted by host and by nvidia-smi's number.
fn by_uuid(ranks: &[RankReport], seen: Vec<BTreeMap<String, GpuFold>>, pids: &Pids<'_>) -> Vec<GpuReport> {
    let mut folds = BTreeMap::<String, (Option<String>, GpuFold)>::new();
    let mut users = FxHashMap::<&str, Vec<Rank>>::default();
    for (rank, gpus) in ranks.iter().zip(seen) {
        for (uuid, fold) in gpus {
            folds.entry(uuid).or_insert_with(|| (rank.host.clone(), GpuFold::default())).1.merge(fold);
        }
        for uuid in rank.devices.iter().filter_map(|device| device.uuid.as_deref()) {
            users.entry(uuid).or_default().push(rank.rank);
        }
    }
    let gpus = folds.into_iter().map(|(uuid, (host, fold))| {
        let sample = fold.fullest.unwrap_or_default();
        let processes = sample.processes.map(|processes| {
            let named = processes.into_iter().map(|process| ProcessOnGpu {
                pid: process.pid,
                rank: pids.get(&(host.as_deref(), process.pid)).copied(),
                used_bytes: process.used_bytes,
                graphics: process.graphics == Some(true),
            });
            let mut named: Vec<_> = named.collect();
            named.sort_by_key(|process| (Reverse(process.used_bytes), process.rank));
            named
        });
        let (index, name) = fold.row.map(|row| (row.index, row.name)).unwrap_or_default();
        GpuReport {
            ranks: users.remove(uuid.as_str()).unwrap_or_default(),
            uuid,
            host,
            index,
            name,
            total_bytes: sample.total_bytes,
            used_bytes: sample.used_bytes,
            free_bytes: sample.free_bytes,
            driver_reserved_bytes: sample.driver_reserved_bytes,
            gpu_utilization: fold.busy.value(),
            memory_utilization: fold.memory_busy.value(),
            processes,
        }
    });
    let mut gpus: Vec<_> = gpus.collect();
    gpus.sort_by(|a, b| (&a.host, a.index).cmp(&(&b.host, b.index)));
    gpus
}
