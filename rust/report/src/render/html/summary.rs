//! What the page says of the whole job: findings, the imbalance, troubles, GPUs and notes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::{Bytes, Rank};
use serde_json::{Value, json};

use super::detail::placed;
use super::timeline::MAX_STAGES;
use crate::model::{Finding, Imbalance, LineBytes, Place, RankReport};
use crate::render::text::overview::{gaps_in_measurement, trouble};
use crate::{Recording, Report, words};

const MAX_FINDINGS: usize = 100;
const MAX_STACK: usize = 12;
const MAX_LINES: usize = 6;
const MAX_SENTENCES: usize = 20;
const MAX_PROCESSES: usize = 8;

pub fn summary(recording: &Recording, more_warnings: &[String]) -> Value {
    let report = &recording.report;
    let missing = &report.run.missing_ranks;
    let missing = (!missing.is_empty()).then(|| {
        let ranks = words::ranks(missing.iter().copied());
        format!("There is no recording of {ranks}, so the heaviest rank may not be shown.")
    });
    let troubles = by_sentence(report, |rank| rank.stages.iter().filter_map(trouble).collect());
    let troubles = troubles.map(|(text, ranks)| format!("{} {text}", words::capitalized(&ranks)));
    let notes = by_sentence(report, |rank| gaps_in_measurement(rank).collect());
    let notes = notes.map(|(text, ranks)| format!("{text} ({ranks})."));
    let gpus = report.gpus.iter().map(|gpu| {
        json!({
            "uuid": gpu.uuid, "name": gpu.name, "index": gpu.index, "total": gpu.total_bytes, "used": gpu.used_bytes,
            "processes": gpu.processes.as_ref().map(|all| all.iter().take(MAX_PROCESSES).collect::<Vec<_>>()),
        })
    });
    json!({
        "run": report.run.id,
        "version": env!("CARGO_PKG_VERSION"),
        "started": recording.started().map(|time| time.strftime("%Y-%m-%d %H:%M UTC").to_string()),
        "world_size": report.run.world_size,
        "steps": report.ranks.iter().map(|rank| rank.steps).max(),
        "stages_left_out": report.ranks.iter().any(|rank| rank.stages.len() > MAX_STAGES).then_some(MAX_STAGES),
        "heaviest": report.by_weight().first().map(|(rank, _)| rank.rank),
        "imbalance": report.imbalance.as_ref().map(|gap| imbalance(report, gap)),
        "findings": findings(report),
        "more_findings": report.findings.len().saturating_sub(MAX_FINDINGS),
        "troubles": bounded(missing.into_iter().chain(troubles)),
        "notes": bounded(notes),
        "warnings": bounded(report.warnings.iter().chain(more_warnings).cloned()),
        "gpus": gpus.collect::<Vec<_>>(),
    })
}

/// Each sentence with the ranks of which it is true. The odd one out is first, as the likelier cause.
fn by_sentence(
    report: &Report,
    sentences: impl Fn(&RankReport) -> Vec<String>,
) -> impl Iterator<Item = (String, String)> {
    let mut groups = BTreeMap::<String, Vec<Rank>>::new();
    for rank in &report.ranks {
        for sentence in sentences(rank) {
            let ranks = groups.entry(sentence).or_default();
            ranks.extend((ranks.last() != Some(&rank.rank)).then_some(rank.rank));
        }
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, ranks)| ranks.len());
    groups.into_iter().map(|(text, ranks)| (text, words::ranks(ranks)))
}

fn bounded(mut sentences: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = sentences.by_ref().take(MAX_SENTENCES).collect();
    let more = sentences.count();
    shown.extend((more > 0).then(|| format!("And {more} more, which `merge --format json` has.")));
    shown
}

fn imbalance(report: &Report, gap: &Imbalance) -> Value {
    let mut lines: Vec<&LineBytes> = gap.by_line.iter().flatten().collect();
    lines.sort_by_key(|row| Reverse(row.bytes.0.unsigned_abs()));
    let rest = lines.split_off(lines.len().min(MAX_LINES));
    let bytes: Bytes = rest.iter().map(|row| row.bytes).sum();
    let rest =
        (!rest.is_empty()).then(|| json!({"bytes": bytes, "place": words::count(rest.len(), "more line")}));
    let lines = lines.iter().map(|row| placed(row, &row.place, &report.source)).chain(rest);
    json!({
        "heavy": gap.max_rank, "light": gap.min_rank, "spread": gap.spread_bytes,
        "since": gap.since_step.filter(|_| gap.until_step.is_none() && gap.openings == Some(1)),
        "lines": lines.collect::<Vec<_>>(),
    })
}

/// Each with the index of the finding that it is a symptom of.
fn findings(report: &Report) -> Vec<Value> {
    let shown = &report.findings[..report.findings.len().min(MAX_FINDINGS)];
    let describe = |finding: &Finding| {
        let causes = shown.iter().enumerate().filter(|(_, other)| Some(other.code) == finding.cause);
        let shared = |other: &Finding| other.ranks.iter().any(|rank| finding.ranks.contains(rank));
        let cause = causes.filter(|(_, other)| other.cause.is_none()).min_by_key(|(_, other)| !shared(other));
        let stack = finding.stack.iter().take(MAX_STACK).map(|frame| {
            let place = Place { file: Some(frame.file.clone()), line: Some(frame.line), label: None };
            placed(frame, &place, &report.source)
        });
        json!({
            "code": finding.code, "severity": finding.severity, "bytes": finding.bytes, "device": finding.device,
            "rank": finding.ranks.first(), "ranks": words::ranks(finding.ranks.iter().copied()),
            "holder": finding.holder, "message": finding.message, "fix": finding.fix,
            "stack": stack.collect::<Vec<_>>(), "cause": cause.map(|(index, _)| index),
        })
    };
    shown.iter().map(describe).collect()
}
