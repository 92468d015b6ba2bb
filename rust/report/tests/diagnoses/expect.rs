//! The three things that a test can say of a made-up job's findings.

use memprof_report::model::Finding;

use crate::made_up::MadeUp;

/// Compares the findings of each titled job, of which there must be some, with the snapshot `name`.
#[track_caller]
pub fn snapshot<const N: usize>(name: &str, jobs: [(&str, MadeUp); N]) {
    let sections = jobs.map(|(title, job)| {
        let text = findings(job);
        assert!(!text.is_empty(), "no finding for: {title}");
        format!("# {title}\n{text}")
    });
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, sections.join("\n"));
    });
}

#[track_caller]
pub fn nothing(job: MadeUp) {
    assert_eq!(findings(job), "");
}

/// The findings of `job(yes)` say `text`, and those of `job(no)`, which differs by one, do not.
#[track_caller]
pub fn boundary(text: &str, [yes, no]: [i64; 2], job: impl Fn(i64) -> MadeUp) {
    assert_eq!(yes.abs_diff(no), 1);
    let (with, without) = (findings(job(yes)), findings(job(no)));
    assert!(with.contains(text), "{text:?} is missing at {yes}:\n{with}");
    assert!(!without.contains(text), "{text:?} is still there at {no}:\n{without}");
}

/// For [`boundary`]: true from `value` up.
pub fn from(value: i64) -> [i64; 2] {
    [value, value - 1]
}

pub fn above(value: i64) -> [i64; 2] {
    [value + 1, value]
}

pub fn up_to(value: i64) -> [i64; 2] {
    [value, value + 1]
}

pub fn below(value: i64) -> [i64; 2] {
    [value - 1, value]
}

pub fn findings(job: MadeUp) -> String {
    job.report().findings.iter().map(describe).collect()
}

fn describe(finding: &Finding) -> String {
    assert!(finding.kind.is_none_or(|kind| finding.code.kinds().contains(&kind)), "{finding:?}");
    let kind = finding.kind.map(|kind| format!("/{kind}")).unwrap_or_default();
    let ranks: Vec<_> = finding.ranks.iter().map(ToString::to_string).collect();
    let facts = [
        Some(format!("{} {}{kind} on rank {}", finding.severity, finding.code, ranks.join("+"))),
        finding.device.map(|device| device.to_string()),
        finding.bytes.map(|bytes| bytes.to_string()),
        finding.holder.as_ref().map(|holder| format!("held by {holder}")),
        finding.stack.first().map(|frame| format!("at {}:{}", frame.file, frame.line)),
        finding.cause.map(|cause| format!("caused by {cause}")),
        finding.urgent.then(|| "urgent".to_owned()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    format!("{}\n  {}\n  Fix: {}\n  {:?}\n", facts.join(", "), finding.message, finding.fix, finding.figures)
}
