//! The thread that samples the host memory of the rank and of its data loader's workers.

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(target_os = "linux")]
mod linux;

use std::time::Instant;

use memprof_format::Bytes;
use memprof_format::tables::HostSampleRow;

use super::Schedule;
use crate::recorder::{Fault, Shared};

/// For PSS the kernel walks a process's page tables, under a lock that its allocations need. So a
/// reading is followed by a pause of this many times its length.
const PAUSE_FACTOR: u32 = 100;

/// What only Python knows.
#[derive(Clone, Debug, Default)]
pub struct HostFacts {
    pub workers: Vec<i32>,
    /// The name that torch gives a worker, in the versions that do. It weeds out other children.
    pub worker_name: Option<String>,
    pub pinned: Option<Bytes>,
}

#[cfg(target_os = "linux")]
use linux::read;

#[cfg(not(target_os = "linux"))]
fn read(_: &HostFacts) -> HostSampleRow {
    HostSampleRow::default()
}

pub fn run(shared: &Shared, schedule: Schedule<'_>) -> Result<(), Fault> {
    schedule.repeat(|| {
        let facts = shared.host_facts.lock()?.clone();
        let step = shared.with(|engine| engine.timeline().position().step)?;
        let started = Instant::now();
        let row = HostSampleRow {
            step,
            time_us: memprof_format::Micros::now(),
            pinned_bytes: facts.pinned,
            ..read(&facts)
        };
        let pause = started.elapsed() * PAUSE_FACTOR;
        shared.with(|engine| engine.add_samples(|rows| rows.host_samples.push(row)))?;
        Ok(pause)
    })
}
