//! `--max-host`: what each node's ranks and their workers take together.

use super::{Limit, Subject, Verdict};
use crate::model::Report;
use crate::words;

/// Judges the node that is the furthest over its limit, or the nearest to it.
pub fn judge(report: &Report, limit: &Limit) -> Verdict<'static> {
    let nodes =
        report.nodes.iter().map(|node| Some((node, node.total_bytes?, limit.bytes(node.limit_bytes)?)));
    let nodes = nodes.collect::<Option<Vec<_>>>().unwrap_or_default();
    let Some((node, total, most)) = nodes.into_iter().max_by_key(|(_, total, most)| *total - *most) else {
        let text =
            "Host memory is unknown: it needs a sample of each rank, and for a percentage the node's limit.";
        return Subject::Host.fails(text);
    };
    let limit = match (limit, node.limit_bytes) {
        (Limit::Percent(_), Some(whole)) => format!("{limit} of the node's {whole} ({most})"),
        _ => limit.to_string(),
    };
    let relation = if total > most { format!("{} over", total - most) } else { "within".to_owned() };
    let ranks = words::ranks(node.ranks.iter().copied());
    Subject::Host.verdict(
        total <= most,
        format!(
            "The host memory of {ranks}, with any workers, peaks at {total}, {relation} the limit of {limit}."
        ),
    )
}
