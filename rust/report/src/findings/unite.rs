//! Makes one finding of those that report the same thing on several ranks, devices or stages.

use std::collections::BTreeMap;

use crate::model::Finding;

/// Findings with the same code and subject become one, which has all their ranks. The rest of it is that of
/// the most severe, then of the heaviest, then of the first.
pub fn unite(findings: Vec<Finding>) -> Vec<Finding> {
    let weight =
        |finding: &Finding| (finding.severity, finding.weight.or(finding.bytes.map(|bytes| bytes.0)));
    let mut united = BTreeMap::<_, Finding>::new();
    for mut finding in findings {
        let key = (finding.code, finding.subject.clone());
        if let Some(mut other) = united.remove(&key) {
            if weight(&other) >= weight(&finding) {
                std::mem::swap(&mut finding, &mut other);
            }
            finding.ranks.append(&mut other.ranks);
        }
        united.insert(key, finding);
    }
    for finding in united.values_mut() {
        finding.ranks.sort_unstable();
        finding.ranks.dedup();
    }
    united.into_values().collect()
}
