//! The report. Every output renders this one value, and its field names are the JSON keys, which
//! are a promise: add to them, but never rename or remove one. `docs/report.md` explains each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use memprof_format::tables::ProcessMemory;
use memprof_format::{Bytes, Category, Device, Micros, Phase, Rank, Source, Status, Step};
use serde::Serialize;

mod finding;
mod movement;

pub use finding::{Finding, HeldLine, Severity, StackLine};
pub use movement::{Activity, LineTraffic, ModuleTraffic, Moved, Movement, OperatorTraffic, Transfer};

#[derive(Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub run: RunInfo,
    pub ranks: Vec<RankReport>,
    pub imbalance: Option<Imbalance>,
    pub gpus: Vec<GpuReport>,
    /// Worst first.
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub source: SourceText,
}

/// Text by file and line.
pub type SourceText = BTreeMap<Arc<str>, BTreeMap<i32, String>>;

#[derive(Debug, Serialize)]
pub struct RunInfo {
    pub id: String,
    pub world_size: i32,
    pub missing_ranks: Vec<Rank>,
    pub other_runs: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct RankReport {
    pub rank: Rank,
    pub host: Option<String>,
    /// The worst of its stages'.
    pub status: Status,
    /// Finished training batches.
    pub steps: i64,
    pub stages: Vec<StageReport>,
    /// Why something was not measured.
    pub notes: Vec<String>,
    /// The training device comes first.
    pub devices: Vec<DeviceReport>,
    pub host_memory: Option<HostMemory>,
    #[serde(skip)]
    pub training_device: Option<Device>,
    /// Of the lines that variables were seen to hold the most of.
    #[serde(skip)]
    pub held_lines: Vec<HeldLine>,
}

/// Each figure is the highest that was sampled.
#[derive(Debug, Default, Serialize)]
pub struct HostMemory {
    #[serde(flatten)]
    pub process: ProcessMemory,
    /// The data loader's workers, when together they held the most.
    pub workers: Vec<ProcessMemory>,
    pub pinned_bytes: Option<Bytes>,
    pub descriptor_limit: Option<i64>,
    pub shm_used_bytes: Option<Bytes>,
    pub shm_limit_bytes: Option<Bytes>,
    pub cgroup_used_bytes: Option<Bytes>,
    pub cgroup_limit_bytes: Option<Bytes>,
}

#[derive(Debug, Serialize)]
pub struct StageReport {
    pub stage: Option<String>,
    pub status: Status,
    pub steps: i64,
    pub error: Option<String>,
    /// Where a stage that did not finish was last seen.
    pub last_step: Option<Step>,
    pub last_phase: Option<Phase>,
    #[serde(skip)]
    pub pid: Option<i64>,
    #[serde(skip)]
    pub segment: i32,
}

impl StageReport {
    /// The stage of code that runs outside a Trainer.
    pub const SCRIPT: &str = "script";

    pub fn is(&self, name: &str) -> bool {
        self.stage.as_deref() == Some(name)
    }

    pub fn trains(&self) -> bool {
        self.is("fit") || (self.is(Self::SCRIPT) && self.steps > 0)
    }

    /// It is only what a script does around its Trainers, or what a launcher does around its workers.
    pub fn is_idle_script(&self) -> bool {
        self.is(Self::SCRIPT) && self.steps == 0
    }
}

#[derive(Debug, Serialize)]
pub struct DeviceReport {
    pub device: Device,
    pub source: Source,
    /// Why the source is not the tap.
    pub reason: Option<String>,
    pub uuid: Option<String>,
    pub peak: Option<PeakReport>,
    pub phases: BTreeMap<Phase, PhaseSummary>,
    pub allocator: Option<AllocatorSummary>,
    pub lines: Option<Vec<LineTotals>>,
    #[serde(flatten)]
    pub movement: Movement,
    pub ledger: Option<GpuLedger>,
}

#[derive(Debug, Serialize)]
pub struct PeakReport {
    /// `None` where torch's counters only bound it.
    pub bytes: Option<Bytes>,
    pub at_least_bytes: Bytes,
    pub stage: Option<String>,
    pub step: Step,
    pub phase: Phase,
    #[serde(flatten)]
    pub held: PeakContents,
    /// The number of that stage, from 0.
    pub segment: i32,
    /// Another stage has the same name.
    #[serde(skip)]
    pub stage_repeats: bool,
}

/// What was live at a peak. All of it is `None` without the tap.
#[derive(Debug, Default, Serialize)]
pub struct PeakContents {
    pub by_category: Option<BTreeMap<Category, Bytes>>,
    pub by_line: Option<Vec<LineBytes>>,
    pub by_module: Option<Vec<ModuleBytes>>,
    pub largest_blocks: Option<Vec<LargeBlock>>,
    pub untracked_bytes: Option<Bytes>,
}

/// A line, or the label of work that has none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Place {
    pub file: Option<Arc<str>>,
    pub line: Option<i32>,
    pub label: Option<Arc<str>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LineBytes {
    #[serde(flatten)]
    pub place: Place,
    pub bytes: Bytes,
}

#[derive(Debug, Serialize)]
pub struct ModuleBytes {
    pub module: String,
    pub bytes: Bytes,
    /// With its submodules'.
    pub inclusive_bytes: Bytes,
}

#[derive(Debug, Serialize)]
pub struct LargeBlock {
    /// Of one block. `count` such blocks were live.
    pub bytes: Bytes,
    pub count: i64,
    pub category: Category,
    pub name: Option<String>,
    pub shape: Option<Vec<i64>>,
    pub dtype: Option<String>,
    pub module: String,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct PhaseSummary {
    /// The highest in any step. `None` where torch's counters only bound it.
    pub peak_bytes: Option<Bytes>,
    pub at_least_bytes: Bytes,
    /// The step of that peak.
    pub step: Step,
    /// Summed over all steps.
    pub net_bytes: Bytes,
    /// How many steps had this phase.
    pub count: i64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct AllocatorSummary {
    pub peak_reserved_bytes: Bytes,
    pub max_inactive_split_bytes: Bytes,
    pub retries: i64,
    pub ooms: i64,
}

#[derive(Debug, Serialize)]
pub struct LineTotals {
    #[serde(flatten)]
    pub place: Place,
    pub function: Option<String>,
    #[serde(flatten)]
    pub own: Flow,
    pub held_peak_bytes: Bytes,
    /// With the lines that it calls.
    pub inclusive: Flow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[allow(clippy::struct_field_names, reason = "these are JSON keys")]
pub struct Flow {
    pub allocated_bytes: Bytes,
    pub freed_bytes: Bytes,
    pub net_bytes: Bytes,
    pub peak_bytes: Bytes,
}

/// One instant of one GPU, from torch's tensors up to nvidia-smi's figure.
#[derive(Debug, Serialize)]
pub struct GpuLedger {
    pub step: Step,
    pub allocated: Bytes,
    pub cached_free: Bytes,
    pub fragmented: Bytes,
    pub reserved: Bytes,
    pub context_and_libraries: Option<Bytes>,
    pub process: Option<Bytes>,
    pub other_ranks: Option<Bytes>,
    pub other_processes: Option<Bytes>,
    pub unexplained: Bytes,
    pub device_used: Bytes,
    /// Why some of the figures are `None`.
    pub reason: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Imbalance {
    pub max_rank: Rank,
    pub min_rank: Rank,
    pub spread_bytes: Bytes,
    /// Where the heavier rank peaks.
    pub phase: Phase,
    pub step: Step,
    /// The first step in which the gap was open, and the last unless it stayed open to the end.
    pub since_step: Option<Step>,
    pub until_step: Option<Step>,
    /// How many separate times it opened.
    pub openings: Option<usize>,
    /// The gap in its first step, and in the step of the heavier rank's peak.
    #[serde(skip)]
    pub gaps: Option<(Bytes, Bytes)>,
    /// The heavier peak minus the lighter one. Each sums to `spread_bytes`.
    pub by_line: Option<Vec<LineBytes>>,
    pub by_category: Option<BTreeMap<Category, Bytes>>,
}

/// A GPU at its fullest.
#[derive(Debug, Serialize)]
pub struct GpuReport {
    pub uuid: String,
    pub host: Option<String>,
    pub index: Option<i32>,
    pub name: Option<String>,
    /// The ranks that have a context on it.
    pub ranks: Vec<Rank>,
    pub total_bytes: Option<Bytes>,
    pub used_bytes: Option<Bytes>,
    pub free_bytes: Option<Bytes>,
    pub driver_reserved_bytes: Option<Bytes>,
    /// Percentages, averaged over the run.
    pub gpu_utilization: Option<f64>,
    pub memory_utilization: Option<f64>,
    pub processes: Option<Vec<ProcessOnGpu>>,
}

#[derive(Debug, Serialize)]
pub struct ProcessOnGpu {
    pub pid: i64,
    pub rank: Option<Rank>,
    pub used_bytes: Option<Bytes>,
}

/// A row of `list`.
#[derive(Debug)]
pub struct RunListing {
    pub id: String,
    pub path: PathBuf,
    pub started: Option<Micros>,
    pub stages: Vec<String>,
    pub ranks_found: usize,
    pub world_size: i32,
    pub status: Status,
    pub steps: i64,
}

impl RankReport {
    pub fn training(&self) -> Option<&DeviceReport> {
        self.devices.first().filter(|device| Some(device.device) == self.training_device)
    }

    /// The peak of the training device.
    pub fn peak(&self) -> Option<&PeakReport> {
        self.training()?.peak.as_ref()
    }
}

impl Report {
    pub fn rank(&self, rank: Rank) -> Option<&RankReport> {
        self.ranks.iter().find(|report| report.rank == rank)
    }

    /// The ranks that have a peak on their training device, heaviest first.
    pub fn by_weight(&self) -> Vec<(&RankReport, &PeakReport)> {
        by_weight(&self.ranks)
    }
}

pub(crate) fn by_weight(ranks: &[RankReport]) -> Vec<(&RankReport, &PeakReport)> {
    let mut ranks: Vec<_> = ranks.iter().filter_map(|rank| Some((rank, rank.peak()?))).collect();
    ranks.sort_by_key(|(rank, peak)| (std::cmp::Reverse(peak.at_least_bytes), rank.rank));
    ranks
}

/// Adds up the rows of each place, drops those that come to nothing, and puts the largest first.
pub(crate) fn sum_by_line(rows: impl IntoIterator<Item = (Place, Bytes)>) -> Vec<LineBytes> {
    let mut sums = BTreeMap::<Place, Bytes>::new();
    for (place, bytes) in rows {
        *sums.entry(place).or_default() += bytes;
    }
    let sums = sums.into_iter().filter(|(_, bytes)| *bytes != Bytes::ZERO);
    let mut rows: Vec<_> = sums.map(|(place, bytes)| LineBytes { place, bytes }).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.bytes));
    rows
}
