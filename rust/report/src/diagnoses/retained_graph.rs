//! A tensor from earlier steps keeps their autograd graphs, with all that those have saved.

use crate::advice::growth;
use crate::evidence::{DeviceEvidence, Retention};
use crate::model::{Finding, FindingCode};

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let groups = evidence.growth.iter().filter(|group| group.retention == Retention::Graph);
    let findings = groups.filter_map(|group| {
        let (holder, rate) = (group.holder?, growth::rate(group, group.growth?));
        let opening = format!(
            "{} keeps the autograd graphs of earlier steps, and with them gains {rate} from {}.",
            holder.path,
            growth::lines(evidence, group)
        );
        let fix = format!("Call detach() on the value before it goes into {}.", holder.root);
        Some(growth::finding(FindingCode::RetainedGraph, evidence, group, &opening, fix))
    });
    findings.collect()
}
