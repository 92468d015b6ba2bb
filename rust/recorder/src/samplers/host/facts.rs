//! What the host's sampler cannot read from `/proc`, and is told by Python.

use std::path::PathBuf;

use memprof_format::Bytes;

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
