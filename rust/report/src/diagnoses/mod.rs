//! Turns evidence into findings. A diagnosis is one file, one line here, and one page of the docs.

mod ddp_buckets;
mod dominant_peak;
mod fragmentation;

mod headroom;
mod hidden_transfer;
mod leak;
mod leftover;
mod oom;
mod outside_allocator;
mod phase_spike;
mod rank_imbalance;
mod reference_cycle;
mod retained_graph;
mod shared_memory;
mod stray_device;
mod worker_growth;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use memprof_format::{Bytes, Device};

use crate::Report;
use crate::evidence::DeviceEvidence;
use crate::model::{Finding, RankReport, Severity};

/// A memory finding warns from this size, however large the device is.
const WARNS_FROM: Bytes = Bytes(32 << 20);

struct Diagnosis {
    code: &'static str,
    page: &'static str,
    /// Runs on each device of each segment, as its rank is read.
    of_case: Option<fn(&DeviceEvidence<'_>) -> Vec<Finding>>,
    /// Runs once all ranks are known, and sets `ranks` itself.
    of_run: Option<fn(&Report) -> Vec<Finding>>,
}

macro_rules! diagnosis {
    ($code:literal, $of_case:expr, $of_run:expr) => {
        Diagnosis {
            code: $code,
            page: include_str!(concat!("../../../../docs/diagnoses/", $code, ".md")),
            of_case: $of_case,
            of_run: $of_run,
        }
    };
}

const ALL: &[Diagnosis] = &[
    diagnosis!("leak", Some(leak::check), None),
    diagnosis!("stray-device", None, Some(stray_device::check_run)),
    diagnosis!("dominant-peak", Some(dominant_peak::check), None),
    diagnosis!("hidden-transfer", None, Some(hidden_transfer::check_run)),
    diagnosis!("reference-cycle", Some(reference_cycle::check), None),
    diagnosis!("retained-graph", Some(retained_graph::check), None),
    diagnosis!("leftover", Some(leftover::check), None),
    diagnosis!("shared-memory", Some(shared_memory::check), None),
    diagnosis!("fragmentation", Some(fragmentation::check), None),
    diagnosis!("outside-allocator", Some(outside_allocator::check), Some(outside_allocator::check_run)),
    diagnosis!("worker-growth", Some(worker_growth::check), None),
    diagnosis!("phase-spike", Some(phase_spike::check), None),
    diagnosis!("ddp-buckets", Some(ddp_buckets::check), None),
    diagnosis!("rank-imbalance", None, Some(rank_imbalance::check_run)),
    diagnosis!("oom", Some(oom::check), Some(oom::check_run)),
    diagnosis!("headroom", Some(headroom::check), None),
];

/// Every diagnosis's code, in alphabetical order.
pub fn codes() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|diagnosis| diagnosis.code).collect::<BTreeSet<_>>().into_iter()
}

/// A diagnosis's page of the docs, as Markdown.
pub fn page(code: &str) -> Option<&'static str> {
    ALL.iter().find(|diagnosis| diagnosis.code == code).map(|diagnosis| diagnosis.page)
}

pub(crate) fn by_size(bytes: Bytes) -> Severity {
    if bytes >= WARNS_FROM { Severity::Warning } else { Severity::Info }
}

/// The subject of a finding on what a variable holds. It is the same for each rank's own GPU.
pub(crate) fn held_by(evidence: &DeviceEvidence<'_>, root: &str) -> String {
    format!("{}{root}", evidence.device == Device::Cpu)
}

/// The findings of one device in one segment. Their `ranks` are left to the caller.
pub(crate) fn examine(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    // The Tuner's trials fill the device on purpose.
    let wanted = ALL.iter().filter(|diagnosis| !evidence.is("tune") || diagnosis.code == "oom");
    let found = wanted.flat_map(|diagnosis| {
        let findings = diagnosis.of_case.map(|check| check(evidence)).unwrap_or_default();
        findings.into_iter().map(|finding| Finding { code: diagnosis.code, ..finding })
    });
    found.collect()
}

/// Makes findings the rank's, once all its stages are known.
pub(crate) fn settle(findings: &mut Vec<Finding>, rank: &RankReport) {
    // What fills one stage's peak is beside the point if another stage peaks higher.
    let peak = rank.peak().map(|peak| peak.at_least_bytes.0);
    findings.retain(|finding| finding.code != "dominant-peak" || finding.weight >= peak);
    // What one stage has leaked is there before the next one's first batch.
    let leaks = findings.iter().filter(|finding| matches!(finding.code, "leak" | "retained-graph"));
    let leaked: BTreeMap<_, _> = leaks.map(|leak| (leak.subject.clone(), leak.bytes)).collect();
    findings.retain(|finding| {
        let explained = leaked.get(&finding.subject).copied().flatten().map(|bytes| bytes * 2);
        finding.code != "leftover" || explained < finding.bytes
    });
    for finding in findings {
        (finding.ranks, finding.figures_of) = (vec![rank.rank], Some(rank.rank));
    }
}

/// Adds the findings that need every rank, makes one of those that are alike, and puts the worst first.
pub(crate) fn conclude(report: &mut Report) {
    let mut findings = Vec::new();
    for diagnosis in ALL {
        let found = diagnosis.of_run.map(|check| check(report)).unwrap_or_default();
        findings.extend(found.into_iter().map(|finding| Finding { code: diagnosis.code, ..finding }));
    }
    findings.append(&mut report.findings);
    let mut findings = unite(findings);
    rank_imbalance::relate(&mut findings);
    findings.sort_by_key(|finding| {
        (Reverse(finding.severity), finding.code == "headroom", Reverse(finding.bytes))
    });
    report.findings = findings;
}

/// Makes one finding of those with the same code and subject.
pub(crate) fn unite(findings: Vec<Finding>) -> Vec<Finding> {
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
