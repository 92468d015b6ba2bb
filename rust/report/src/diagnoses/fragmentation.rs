//! There was enough free memory for a request, but in pieces that torch could not give back.

use memprof_format::Bytes;
use memprof_format::tables::ShortageRow;

use super::{WARNS_FROM, by_size};
use crate::evidence::DeviceEvidence;
use crate::model::Finding;
use crate::words;

/// By then torch has released every segment that was wholly free, so what is free is in split ones.
/// It counts if it exceeds the request, or if with it a request that failed would have fitted.
pub fn stranded(evidence: &DeviceEvidence<'_>, shortage: &ShortageRow) -> Option<Bytes> {
    let needed = shortage.allocated_bytes + shortage.requested_bytes;
    let would_fit = shortage.failed && evidence.limit.is_some_and(|(limit, _)| needed <= limit);
    let counts = |free: &Bytes| *free >= shortage.requested_bytes || (would_fit && *free >= WARNS_FROM);
    Some(shortage.reserved_bytes? - shortage.allocated_bytes).filter(counts)
}

pub fn fix(evidence: &DeviceEvidence<'_>) -> String {
    let order = "Make long-lived tensors before the large short-lived ones, and pad inputs to a few sizes.";
    if evidence.settings.expandable_segments {
        return order.to_owned();
    }
    format!("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Or else {}", order.to_lowercase())
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let shortages = evidence.shortages.iter().filter_map(|row| Some((row, stranded(evidence, row)?)));
    let findings = shortages.map(|(row, free)| {
        let outcome = if row.failed { "failed" } else { "made torch empty its cache and try again" };
        let enough = if free < row.requested_bytes { " With that, it would have fitted." } else { "" };
        Finding {
            severity: by_size(free),
            bytes: Some(free),
            message: format!(
                "A request for {} by {} {outcome} {}, though {free} was free in segments that other tensors \
                 were partly using.{enough}",
                row.requested_bytes,
                evidence.spell(row.site),
                words::moment(row.phase, row.step),
            ),
            fix: fix(evidence),
            figures: [("requested_bytes", row.requested_bytes.0), ("step", row.step.0)].into(),
            kind: Some(if row.failed { "failure" } else { "retry" }),
            ..evidence.finding(Some(row.site))
        }
    });
    findings.collect()
}
