//! Tensors that nothing can reach wait for Python's collector, which does not know their size.

use crate::advice::growth;
use crate::evidence::{DeviceEvidence, Retention};
use crate::model::Finding;

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let growth = evidence.growth.iter().filter(|group| group.retention == Retention::Cycle);
    let findings = growth.map(|group| {
        let through = group.holder.map(|holder| format!(" through {}", holder.path)).unwrap_or_default();
        let message = format!(
            "Tensors from {} are caught in a reference cycle{through}. Only Python's collector releases them, \
             and up to {} has waited for it.",
            growth::lines(evidence, group),
            group.bytes,
        );
        let fix = if group.holder.is_some_and(|holder| holder.path.contains("()")) {
            "A kept exception refers to its frame and the frame to it. Keep str(error), or del it after use."
        } else {
            "Break the cycle: hold the reference back with weakref, or delete it once the step is done."
        };
        // The collector may run at any time, so nothing is projected.
        let figures = group.growth.map(|_| ("bytes_per_step", crate::words::bytes(group.bytes_per_step).0));
        Finding {
            severity: super::by_size(group.bytes),
            bytes: Some(group.bytes),
            holder: group.path(),
            message,
            fix: fix.to_owned(),
            figures: figures.into_iter().collect(),
            subject: (evidence.device == memprof_format::Device::Cpu).to_string(),
            ..evidence.finding(Some(group.sites[0]))
        }
    });
    findings.collect()
}
