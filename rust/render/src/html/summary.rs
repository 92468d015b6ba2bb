//! What the page says of the whole job: findings, the imbalance, troubles, GPUs and notes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::{Bytes, Rank, Status};
use memprof_report::merge::MergedRun;
use memprof_report::model::{Finding, Imbalance, LineBytes, Plan, PlanOption, RankReport, Report, ShownLine};
use memprof_report::{findings, words};
use serde_json::{Value, json};

use super::detail::placed;
use super::timeline::MAX_STAGES;
use crate::text::troubles::{gaps_in_measurement, trouble_within};

const MAX_FINDINGS: usize = 100;
const MAX_STACK: usize = 12;
const MAX_LINES: usize = 6;
const MAX_SENTENCES: usize = 20;
const MAX_PROCESSES: usize = 8;
/// Lines under a hundredth of their table are shown together, as one row.
const SHOWN_FROM_ONE_IN: u64 = 100;

pub fn summary(recording: &MergedRun, more_warnings: &[String]) -> Value {
    let report = &recording.report;
    let missing = &report.run.missing_ranks;
    let missing = (!missing.is_empty()).then(|| {
        let ranks = words::ranks(missing.iter().copied());
        format!("There is no recording of {ranks}, so the heaviest rank may not be shown.")
    });
    let troubles = by_sentence(report, |rank| {
        rank.stages.iter().filter_map(|stage| trouble_within(stage, usize::MAX)).collect()
    });
    let troubles = troubles.map(|(text, ranks)| format!("{} {text}", words::capitalized(&ranks)));
    let notes = by_sentence(report, |rank| gaps_in_measurement(rank).collect());
    let notes = notes.map(|(text, ranks)| format!("{text} ({ranks})."));
    let ran_out = report.ranks.iter().filter(|rank| rank.status == Status::Oom);
    let ran_out: Vec<_> = ran_out.map(|rank| rank.rank).collect();
    let gpus = report.gpus.iter().map(|gpu| {
        json!({
            "uuid": gpu.uuid, "name": gpu.name, "index": gpu.index, "total": gpu.total_bytes, "used": gpu.used_bytes,
            "processes": gpu.processes.as_ref().map(|all| all.iter().take(MAX_PROCESSES).collect::<Vec<_>>()),
        })
    });
    json!({
        "run": words::run(&report.run),
    "setup": words::setup(&report.run.setup),
    "versions": report.run.setup.versions,
        "version": env!("CARGO_PKG_VERSION"),
        "started": recording.started().map(|time| time.strftime("%Y-%m-%d %H:%M UTC").to_string()),
        "world_size": report.run.world_size,
        "steps": report.ranks.iter().map(|rank| rank.steps).max(),
        "stages_left_out": report.ranks.iter().any(|rank| rank.stages.len() > MAX_STAGES).then_some(MAX_STAGES),
        "heaviest": report.by_weight().first().map(|(rank, _)| rank.rank),
        "out_of_memory": (!ran_out.is_empty()).then(|| words::capitalized(&words::ranks(ran_out))),
        "host_story": crate::text::host::story(report),
        "imbalance": report.imbalance.as_ref().map(|gap| imbalance(report, gap)),
        "findings": findings(report),
        "plan": report.plan.as_ref().map(plan),
        "more_findings": report.findings.len().saturating_sub(MAX_FINDINGS),
        "troubles": bounded(missing.into_iter().chain(troubles)),
        "notes": bounded(notes),
        "warnings": bounded(report.warnings.iter().chain(more_warnings).cloned()),
        "gpus": gpus.collect::<Vec<_>>(),
    })
}

/// Each sentence with the ranks of which it is true. The rarest is first, as the likeliest cause.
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

/// The largest, and one row for the rest.
fn lines(report: &Report, rows: &[LineBytes]) -> Vec<Value> {
    let mut rows = ShownLine::of(rows);
    rows.sort_by_key(|row| Reverse(row.bytes.0.unsigned_abs()));
    let whole: u64 = rows.iter().map(|row| row.bytes.0.unsigned_abs()).fold(0, u64::saturating_add);
    let large = rows.iter().take_while(|row| row.bytes.0.unsigned_abs() >= whole / SHOWN_FROM_ONE_IN).count();
    let shown = large.clamp(1, MAX_LINES);
    let rest = rows.split_off(if rows.len() > shown + 1 { shown } else { rows.len() });
    let bytes: Bytes = rest.iter().map(|row| row.bytes).sum();
    let rest =
        (!rest.is_empty()).then(|| json!({"bytes": bytes, "place": words::count(rest.len(), "more line")}));
    let shown = |row: &ShownLine| {
        placed(
            json!({"bytes": row.bytes, "work": row.work, "from": row.caller.as_ref().map(words::caller)}),
            &row.place,
            &report.source,
        )
    };
    rows.iter().map(shown).chain(rest).collect()
}

/// A line at a time, since the page's text has no control characters.
fn code_lines(code: &str) -> Vec<&str> {
    code.lines().collect()
}

fn plan(plan: &Plan) -> Value {
    let option = |option: &PlanOption| {
        json!({
            "changes": words::change_list(&option.changes).join(" "), "peak": option.peak_bytes, "saves": option.saves_bytes,
            "estimate": option.estimate, "training": words::training(option), "cost": option.cost, "code": code_lines(&option.code),
        })
    };
    json!({
        "rank": plan.rank, "device": plan.device, "peak": plan.recorded.peak_bytes, "notes": plan.notes,
        "options": plan.options.iter().map(option).collect::<Vec<_>>(),
    })
}

fn imbalance(report: &Report, gap: &Imbalance) -> Value {
    json!({
        "heavy": gap.max_rank, "light": gap.min_rank, "spread": gap.spread_bytes,
        "since": gap.since_step.filter(|_| gap.until_step.is_none() && gap.openings == Some(1)),
        "lines": lines(report, gap.by_line.as_deref().unwrap_or_default()),
    })
}

/// Each with the index of the finding that it is a symptom of.
fn findings(report: &Report) -> Vec<Value> {
    let shown = &report.findings[..report.findings.len().min(MAX_FINDINGS)];
    let describe = |finding: &Finding| {
        let stack = finding.stack.iter().take(MAX_STACK).map(|frame| {
            let place = frame.place();
            placed(json!({"at": (&frame.file, frame.line)}), &place, &report.source)
        });
        json!({
            "code": finding.code, "severity": finding.severity, "bytes": finding.bytes, "device": finding.device,
            "kind": finding.kind, "members": finding.ranks, "rank": finding.ranks.first(), "ranks": words::ranks(finding.ranks.iter().copied()),
            "holder": finding.holder, "message": finding.message, "fix": finding.fix,
            "code_to_type": finding.code_to_type.as_deref().map(code_lines),
            "stack": stack.collect::<Vec<_>>(), "cause": findings::cause_of(shown, finding),
            "own": finding.own_caller().map(|own| placed(json!({}), &own.place(), &report.source)),
            "live": finding.by_line.as_ref().map(|rows| lines(report, rows)),
        })
    };
    shown.iter().map(describe).collect()
}
