//! The largest batch that would fit. The planner works it out, and without an answer there is no finding.

use memprof_format::{Bytes, Status};

use crate::advice::{ask, finding_at};
use crate::evidence::DeviceEvidence;
use crate::model::{Asks, Finding, FindingCode};

/// A leak of this size withholds the answer.
const MIN_LEAK: Bytes = Bytes(1 << 20);

pub fn check(evidence: &DeviceEvidence<'_>) -> Option<Finding> {
    // With a leak, no batch fits for long. A step that ran out of memory never showed all that it needs.
    if !evidence.trains_here
        || evidence.stage.status == Status::Oom
        || evidence.growth.iter().any(|group| !group.is_cleared() && group.bytes >= MIN_LEAK)
    {
        return None;
    }
    let (batch, limit, peak) =
        (evidence.settings.batch_size?, evidence.limit?.bytes, evidence.training_peak()?);
    Some(Finding {
        bytes: Some((limit - peak.bytes).max(Bytes::ZERO)),
        figures: [("batch_size", batch), ("limit_bytes", limit.0)].into(),
        question: ask(evidence, Asks::LargestBatch(limit)),
        // Of several ranks, the one with the least room decides.
        weight: Some((peak.bytes - limit).0),
        ..finding_at(FindingCode::Headroom, evidence, None)
    })
}
