//! Bytes that move: between devices, and between a device's memory and its cores.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Device, Direction, SiteId, Step};

/// A site's copies in one direction, or its waits, since the segment began. A later row replaces
/// an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransferRow {
    pub device: Device,
    pub site: SiteId,
    /// Null for a wait.
    pub direction: Option<Direction>,
    pub count: i64,
    pub bytes: Bytes,
    /// The time that the calling thread spent inside these calls.
    pub blocked_ns: i64,
    /// The steps in which any site with this line, `via` and phase did so. Take the highest over those sites.
    /// Null in recordings that predate the column.
    pub line_steps: Option<i64>,
    /// The least that those sites did together in one of those steps. Take the lowest over them.
    pub line_least_count: Option<i64>,
    pub line_least_bytes: Option<Bytes>,
}

/// What one operator read and wrote at one site in a sampled step, estimated from tensor sizes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrafficRow {
    pub step: Step,
    pub device: Device,
    /// For an operator of backward, the site of the forward operator that it differentiates.
    pub site: SiteId,
    pub backward: bool,
    pub operator: String,
    pub calls: i64,
    pub read_bytes: Bytes,
    pub written_bytes: Bytes,
}
