//! The report's part on bytes that move. Copies cross between devices. Traffic stays in one
//! device's memory, and is what NVML's memory utilization follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Bytes, Direction, Phase, Step};
use serde::Serialize;

use super::{Place, StackLine};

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
    /// How many steps had the phase, to divide the figures by.
    pub steps: i64,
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
