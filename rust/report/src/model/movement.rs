//! The report's part on bytes that move. Copies cross between devices. Traffic stays in one
//! device's memory, and is what NVML's memory utilization follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Bytes, Direction, Framework, Phase, Step};
use serde::Serialize;

use super::{Place, StackLine};

/// A line that blocks Python for less in a step has found the GPU idle: that is what the calls themselves take.
pub const NOTICEABLE_SECONDS: f64 = 1e-4;

#[derive(Debug, Default, Serialize)]
pub struct Movement {
    /// Copies and waits of the whole run.
    pub transfers: Option<Vec<Transfer>>,
    pub waits: Option<Vec<Transfer>>,
    pub transfers_reason: Option<String>,
    /// Estimates for one sampled step.
    pub traffic: Option<Vec<LineTraffic>>,
    pub traffic_by_module: Option<Vec<ModuleTraffic>>,
    pub traffic_by_operator: Option<Vec<OperatorTraffic>>,
    pub traffic_step: Option<Step>,
    pub traffic_reason: Option<String>,
    /// NVML's figures over the longest stage.
    pub activity: Option<Vec<Activity>>,
    /// For each line of a library that copies or waits, the user's own line that led to it most often.
    #[serde(skip)]
    pub own_callers: BTreeMap<Place, StackLine>,
}

impl Movement {
    /// The copies, and then the waits.
    pub fn rows(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().chain(&self.waits).flatten()
    }
}

/// A line's copies in one direction, or its waits, in one phase.
#[derive(Debug, Serialize)]
pub struct Transfer {
    #[serde(flatten)]
    pub place: Place,
    /// The library code through which the line did it, such as `logging`.
    pub via: Option<Arc<str>>,
    pub phase: Phase,
    /// `None` for a wait.
    pub direction: Option<Direction>,
    pub batch_upload: bool,
    pub count: i64,
    pub bytes: Bytes,
    pub blocked_seconds: f64,
    /// How many steps had the phase, in the stages that have this row.
    pub steps: i64,
    /// In how many of them it happened. `None` if the recording does not say.
    pub active_steps: Option<i64>,
    /// The lowest count and the fewest bytes in one of those.
    #[serde(skip)]
    pub least: Option<(i64, Bytes)>,
    /// All the steps of those stages, whatever their phases. For the validation inside a fit, its batches.
    #[serde(skip)]
    pub all_steps: i64,
    #[serde(skip)]
    pub context: TransferContext,
}

/// What advice on a copy or a wait depends on. It is that of the row's most frequent site.
#[derive(Clone, Debug)]
pub struct TransferContext {
    pub framework: Framework,
    /// It is in a stage that trains, and not in that stage's evaluation.
    pub trains: bool,
    /// Its steps are the batches of the validation inside a fit.
    pub in_validation: bool,
    pub in_a_module: bool,
    pub doer: Doer,
}

/// Whose code makes the call to CUDA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doer {
    /// An operator or a tensor's method on the line itself.
    Line,
    /// The line calls a `synchronize`.
    Synchronize,
    /// What runs the training and needs it by design: FSDP, DDP, `DeepSpeed`, autograd, an optimizer, a gradient scaler.
    Machinery,
    /// `torch.distributions` checks its arguments.
    DistributionCheck,
    /// torchmetrics checks its inputs.
    MetricCheck,
    /// Another function of torch's, of this name, that the line has called.
    Torch(Arc<str>),
}

impl Transfer {
    /// The most steps in which it can have happened.
    pub fn most_steps(&self) -> i64 {
        self.active_steps.unwrap_or(self.count.min(self.steps))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[allow(clippy::struct_field_names, reason = "these are JSON keys")]
pub struct Moved {
    pub read_bytes: Bytes,
    pub written_bytes: Bytes,
    /// The part of both that backward moved.
    pub backward_bytes: Bytes,
}

impl Moved {
    pub fn total(self) -> Bytes {
        self.read_bytes + self.written_bytes
    }
}

#[derive(Debug, Serialize)]
pub struct LineTraffic {
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub moved: Moved,
}

#[derive(Debug, Serialize)]
pub struct ModuleTraffic {
    pub module: Arc<str>,
    #[serde(flatten)]
    pub moved: Moved,
}

#[derive(Debug, Serialize)]
pub struct OperatorTraffic {
    pub operator: String,
    pub calls: i64,
    #[serde(flatten)]
    pub moved: Moved,
}

/// The means of the NVML samples that were taken in a range of steps.
#[derive(Debug, Serialize)]
pub struct Activity {
    pub first_step: Step,
    pub last_step: Step,
    pub gpu_utilization: Option<f64>,
    pub memory_utilization: Option<f64>,
    pub pcie_in_bytes_per_s: Option<Bytes>,
    pub pcie_out_bytes_per_s: Option<Bytes>,
}
