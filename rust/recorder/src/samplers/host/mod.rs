//! The thread that samples the host memory of the rank and of its data loader's workers.

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(target_os = "linux")]
mod linux;

use std::path::PathBuf;
use std::time::Instant;

use memprof_format::Bytes;
use memprof_format::tables::HostSampleRow;

use super::Schedule;
use crate::Fault;
use crate::shared::Shared;

/// For PSS the kernel walks a process's page tables, under a lock that its allocations need. So a
/// reading is followed by a pause of this many times its length.
const PAUSE_FACTOR: u32 = 100;

/// What only Python knows.
#[derive(Clone, Debug, Default)]
pub struct HostFacts {
    /// The children that have said that they are a loader's workers.
    pub workers: Vec<i32>,
    /// These count too if they have torch's name for a worker, as those from before the recording do.
    pub other_children: Vec<i32>,
    /// Where cgroups are mounted, if not in the usual place.
    pub cgroup_root: Option<PathBuf>,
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
