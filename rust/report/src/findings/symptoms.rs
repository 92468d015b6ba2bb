//! Which finding a symptom belongs to. A finding only names its cause's code, which several may have.

use crate::model::Finding;

/// The index of the finding that `symptom` follows from: of those with the code, the most like it.
pub fn cause(findings: &[Finding], symptom: &Finding) -> Option<usize> {
    let code = symptom.cause?;
    let unlikeness = |other: &Finding| {
        let same_holder = other.holder.is_some() && other.holder == symptom.holder;
        let same_line = !other.stack.is_empty() && other.stack.first() == symptom.stack.first();
        let shares_a_rank = other.ranks.iter().any(|rank| symptom.ranks.binary_search(rank).is_ok());
        (!same_holder, !same_line, !shares_a_rank)
    };
    let named = findings.iter().enumerate().filter(|(_, other)| other.code == code);
    named.min_by_key(|(_, other)| unlikeness(other)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symptom_belongs_to_the_cause_with_its_holder() {
        let finding = |code, holder: &str, cause| Finding {
            code,
            holder: Some(holder.to_owned()),
            cause,
            ..Finding::default()
        };
        let findings = [
            finding("leak", "model.a", None),
            finding("leak", "model.b", None),
            finding("rank-imbalance", "model.b", Some("leak")),
            finding("leftover", "model.b", Some("rank-imbalance")),
            finding("leak", "model.c", Some("phase-spike")),
        ];
        let causes = findings.each_ref().map(|finding| cause(&findings, finding));
        assert_eq!(causes, [None, None, Some(1), Some(2), None]);
    }
}
