//! Accounts for nvidia-smi's figure, from one instant at which torch and NVML were both read.

use memprof_format::Bytes;
use memprof_format::tables::{AllocatorRow, GpuProcess, GpuSampleRow};

use crate::model::Ledger;

/// torch's statistics, with an NVML sample taken while the same bytes were reserved.
pub struct Reading {
    torch: AllocatorRow,
    used: Bytes,
    processes: Option<Vec<GpuProcess>>,
    pid: Option<i64>,
}

impl Reading {
    pub fn new(torch: AllocatorRow, sample: &GpuSampleRow, pid: Option<i64>) -> Option<Self> {
        Some(Self { torch, used: sample.used_bytes?, processes: sample.processes.clone(), pid })
    }

    /// This rank's own use comes first: a neighbour's early peak must not pick a moment before it.
    pub fn is_as_full_as(&self, other: &Self) -> bool {
        (self.torch.reserved_bytes, self.used) >= (other.torch.reserved_bytes, other.used)
    }

    /// What this process holds beyond torch's reserve, if NVML says.
    pub fn outside_torch(&self) -> Option<Bytes> {
        self.shares(|_| false).ok().map(|[own, ..]| own - self.torch.reserved_bytes)
    }

    pub fn ledger(&self, is_rank: impl Fn(i64) -> bool) -> Ledger {
        let AllocatorRow { allocated_bytes: allocated, reserved_bytes: reserved, .. } = self.torch;
        let fragmented = self.torch.inactive_split_bytes;
        let shares = self.shares(is_rank);
        let [process, other_ranks, other_processes] = shares.map_or([None; 3], |shares| shares.map(Some));
        Ledger {
            step: self.torch.step,
            allocated,
            cached_free: reserved - allocated - fragmented,
            fragmented,
            reserved,
            context_and_libraries: process.map(|process| process - reserved),
            process,
            other_ranks,
            other_processes,
            unexplained: self.used - shares.map_or(reserved, |shares| shares.into_iter().sum()),
            device_used: self.used,
            reason: shares.err().map(str::to_owned),
        }
    }

    /// What this process, other ranks and other processes hold, or why that cannot be said.
    fn shares(&self, is_rank: impl Fn(i64) -> bool) -> Result<[Bytes; 3], &'static str> {
        const HIDDEN: &str = "NVML lists no process with this rank's id, as happens in a container";
        let processes = self.processes.as_ref().ok_or("NVML would not list this GPU's processes")?;
        let own = processes.iter().find(|process| Some(process.pid) == self.pid).ok_or(HIDDEN)?;
        let own = own.used_bytes.ok_or("NVML gives no size for this process")?;
        if own < self.torch.reserved_bytes {
            // Another process has, on the host, the id that this rank has in its container.
            return Err(HIDDEN);
        }
        let sum = |ranks| {
            let others = processes.iter().filter(|process| Some(process.pid) != self.pid);
            others
                .filter(|process| is_rank(process.pid) == ranks)
                .filter_map(|process| process.used_bytes)
                .sum()
        };
        Ok([own, sum(true), sum(false)])
    }
}
