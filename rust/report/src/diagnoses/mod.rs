//! Turns evidence into findings. A diagnosis is one file, one line here, one page of the docs and one
//! snapshot.
//!
//! A diagnosis imports no other, and looks at no other's findings. A measure that two of them need belongs in
//! `evidence`, wording that they share in `advice`, and a relation between their findings in `findings`.

mod ddp_buckets;
mod dominant_peak;
mod fragmentation;
mod headroom;
mod hidden_transfer;
mod host_copies;
mod host_leak;
mod host_limit;
mod leak;
mod leftover;
mod oom;
mod outside_allocator;
mod phase_spike;
mod rank_imbalance;
mod reference_cycle;
mod refusal;
mod retained_graph;
mod shared_memory;
mod stray_device;
mod unused_graph;
mod worker_growth;

use memprof_format::StageKind;

use crate::evidence::DeviceEvidence;
use crate::model::{Finding, FindingCode, Report};

struct Diagnosis {
    page: &'static str,
    /// Runs on each device of each segment, as its rank is read.
    of_device: Option<fn(&DeviceEvidence<'_>) -> Vec<Finding>>,
    /// Runs once all ranks are known, and sets `ranks` itself. The report has no findings yet.
    of_run: Option<fn(&Report) -> Vec<Finding>>,
}

macro_rules! diagnosis {
    ($page:literal, $of_device:expr, $of_run:expr) => {
        Diagnosis {
            page: include_str!(concat!("../../../../docs/reference/diagnoses/", $page, ".md")),
            of_device: $of_device,
            of_run: $of_run,
        }
    };
}

fn diagnosis(code: FindingCode) -> Diagnosis {
    use FindingCode as C;
    match code {
        C::DdpBuckets => diagnosis!("ddp-buckets", Some(ddp_buckets::check), None),
        C::DominantPeak => diagnosis!("dominant-peak", Some(dominant_peak::check), None),
        C::Fragmentation => diagnosis!("fragmentation", Some(fragmentation::check), None),
        C::Headroom => diagnosis!("headroom", Some(headroom::check), None),
        C::HiddenTransfer => diagnosis!("hidden-transfer", None, Some(hidden_transfer::check_run)),
        C::HostCopies => diagnosis!("host-copies", None, Some(host_copies::check_run)),
        C::HostLeak => diagnosis!("host-leak", Some(host_leak::check), None),
        C::Leak => diagnosis!("leak", Some(leak::check), None),
        C::Leftover => diagnosis!("leftover", Some(leftover::check), None),
        C::Oom => diagnosis!(
            "oom",
            Some(|evidence| [oom::check(evidence), refusal::check(evidence)].concat()),
            Some(|run| [oom::check_run(run), host_limit::check_run(run)].concat())
        ),
        C::OutsideAllocator => diagnosis!(
            "outside-allocator",
            Some(outside_allocator::check),
            Some(outside_allocator::check_run)
        ),
        C::PhaseSpike => diagnosis!("phase-spike", Some(phase_spike::check), None),
        C::RankImbalance => diagnosis!("rank-imbalance", None, Some(rank_imbalance::check_run)),
        C::ReferenceCycle => diagnosis!("reference-cycle", Some(reference_cycle::check), None),
        C::RetainedGraph => diagnosis!("retained-graph", Some(retained_graph::check), None),
        C::SharedMemory => diagnosis!("shared-memory", Some(shared_memory::check), None),
        C::StrayDevice => diagnosis!("stray-device", None, Some(stray_device::check_run)),
        C::UnusedGraph => diagnosis!("unused-graph", Some(unused_graph::check), None),
        C::WorkerGrowth => diagnosis!("worker-growth", Some(worker_growth::check), None),
    }
}

/// A diagnosis's page of the docs, as Markdown.
pub fn page(code: FindingCode) -> &'static str {
    diagnosis(code).page
}

/// The findings of one device in one segment. Their `ranks` are left to the caller.
pub(crate) fn of_device(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    // The Tuner's trials fill the device on purpose, so only their failures are reported.
    let codes = if evidence.stage.is(StageKind::Tune) { &[FindingCode::Oom] } else { FindingCode::ALL };
    codes.iter().filter_map(|code| diagnosis(*code).of_device).flat_map(|check| check(evidence)).collect()
}

/// The findings that need every rank.
pub(crate) fn of_run(report: &Report) -> Vec<Finding> {
    FindingCode::ALL
        .iter()
        .filter_map(|code| diagnosis(*code).of_run)
        .flat_map(|check| check(report))
        .collect()
}
