//! Keeps one allocator's highs since they were last taken. Its lock is taken inside torch's allocator.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use memprof_tap::{Allocator, Event, Sink, TorchTotals, reserve};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Stat;
use super::names::{ACTIVE, ALLOCATED, BLOCKS};
use crate::poison::lock;

#[derive(Clone, Copy, Default)]
pub struct Highs {
    pub allocations: u64,
    pub allocated: i64,
    pub reserved: i64,
}

/// The statistics that torch keeps for a GPU and not for the CPU.
#[derive(Default)]
struct CpuStats {
    sizes: FxHashMap<usize, i64>,
    bytes: Stat,
    blocks: Stat,
    /// Until the adoption: frees that its list may be too old to know of.
    freed_early: Option<FxHashSet<usize>>,
}

impl CpuStats {
    fn insert(&mut self, address: usize, size: usize) {
        self.remove(address);
        // A block goes uncounted rather than have a larger table abort the job.
        if !reserve::is_sufficient() {
            return;
        }
        reserve::counting_tables(|| self.sizes.insert(address, signed(size)));
        self.bytes.change(signed(size));
        self.blocks.change(1);
    }

    fn remove(&mut self, address: usize) {
        if let Some(size) = self.sizes.remove(&address) {
            self.bytes.change(-size);
            self.blocks.change(-1);
        }
    }
}

fn signed(size: usize) -> i64 {
    i64::try_from(size).unwrap_or(i64::MAX)
}

pub struct Listener {
    allocator: Allocator,
    state: Mutex<(Highs, CpuStats)>,
    events: AtomicU64,
}

impl Listener {
    pub fn new(allocator: Allocator) -> Self {
        let cpu = CpuStats { freed_early: Some(FxHashSet::default()), ..CpuStats::default() };
        Self { allocator, state: Mutex::new((Highs::default(), cpu)), events: AtomicU64::new(0) }
    }

    pub fn events(&self) -> u64 {
        self.events.load(Ordering::Acquire)
    }

    pub fn adopt(&self, blocks: &[(usize, usize)]) {
        let cpu = &mut lock(&self.state).1;
        let freed = cpu.freed_early.take().unwrap_or_default();
        for &(address, size) in blocks {
            if !cpu.sizes.contains_key(&address) && !freed.contains(&address) {
                cpu.insert(address, size);
            }
        }
    }

    /// Starts the highs afresh. For the CPU it also fills in `stats`.
    pub fn take(&self, stats: &mut [Stat]) -> Highs {
        let (highs, cpu) = &mut *lock(&self.state);
        if self.allocator == Allocator::Cpu {
            (stats[ALLOCATED], stats[ACTIVE], stats[BLOCKS]) = (cpu.bytes, cpu.bytes, cpu.blocks);
        }
        mem::take(highs)
    }

    pub fn reset_peaks(&self) {
        let cpu = &mut lock(&self.state).1;
        (cpu.bytes.peak, cpu.blocks.peak) = (cpu.bytes.current, cpu.blocks.current);
    }
}

impl Sink for Listener {
    fn event(&self, event: Event) {
        match event {
            Event::Allocate { allocator, address, size, totals } if allocator == self.allocator => {
                let (highs, cpu) = &mut *lock(&self.state);
                let (allocated, reserved) = if let Some(TorchTotals { allocated, reserved }) = totals {
                    (signed(allocated), signed(reserved))
                } else {
                    cpu.insert(address, size);
                    (cpu.bytes.current, 0)
                };
                highs.allocations += 1;
                highs.allocated = highs.allocated.max(allocated);
                highs.reserved = highs.reserved.max(reserved);
            }
            Event::Free { allocator, address, totals: None } if allocator == self.allocator => {
                let cpu = &mut lock(&self.state).1;
                cpu.remove(address);
                if let Some(freed) = &mut cpu.freed_early {
                    freed.insert(address);
                }
            }
            Event::Free { allocator, .. } | Event::OutOfMemory { allocator, .. }
                if allocator == self.allocator => {}
            _ => return,
        }
        self.events.fetch_add(1, Ordering::Release);
    }
}
