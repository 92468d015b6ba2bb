//! `oom` and `fragmentation`.

use memprof_format::Category::{Activations, BeforeRecording, Parameters, Retained};
use memprof_format::Phase::{self, Forward, Optimizer, Validation};
use memprof_format::tables::HolderKind;
use memprof_format::{Category, StageKind, Status};

use crate::expect::{boundary, from, nothing, snapshot};
use crate::made_up::{GIB, MIB, MadeUp, PID, block, fit, script, stage};

const LINE: &str = "model.py:12";
const FILLER: &str = "model.py:8";
const LIVE: i64 = 1000 * MIB;

/// The job dies on a request for `bytes`, with 1,000 MiB of `category` live and 10 MiB to spare.
pub fn dies(job: MadeUp, phase: Phase, bytes: i64, category: Category) -> MadeUp {
    let live = [block(FILLER, category, 50 * MIB).times(20)];
    job.limit(LIVE + 10 * MIB).fails(LINE, phase, bytes, &live).ends(Status::Oom, phase)
}

fn step_dies(job: MadeUp) -> MadeUp {
    dies(job, Forward, 50 * MIB, Activations)
}

fn keeping(job: MadeUp, bytes: i64) -> MadeUp {
    dies(job, Forward, 50 * MIB, Retained).holds(HolderKind::Other, "model.bank", FILLER, 1, bytes)
}

fn retries(requested: i64, stranded: i64) -> MadeUp {
    let job = fit().fails(LINE, Forward, requested, &[block(FILLER, BeforeRecording, LIVE)]);
    job.stranded(stranded).shortage(|row| row.failed = false)
}

#[test]
fn oom() {
    let leaks =
        |kind| dies(fit().leaks_as(kind, "model.kept", FILLER, 50 * MIB), Forward, 50 * MIB, Retained);
    let beside = |processes: &[(i64, i64)]| step_dies(fit()).nvml(LIVE, |_| processes.to_vec());
    snapshot(
        "oom",
        [
            ("the step's tensors", step_dies(fit())),
            ("under a cap", step_dies(fit()).cap(LIVE + 10 * MIB)),
            ("in a plain loop", step_dies(script())),
            ("in validation", dies(fit(), Validation, 50 * MIB, Activations)),
            ("the model's state", dies(fit(), Forward, 50 * MIB, Parameters)),
            ("the optimizer's step", dies(fit(), Optimizer, 200 * MIB, Parameters)),
            ("one huge request", dies(fit(), Forward, 100 * GIB, Activations)),
            ("a variable keeps it", keeping(fit(), LIVE)),
            ("a variable keeps it on the CPU", keeping(fit().on_cpu(), LIVE)),
            ("killed at the host's limit", crate::outside::killed(fit(), |_| 1950 * MIB)),
            ("a leak", leaks(HolderKind::Other)),
            ("a retained graph", leaks(HolderKind::Graph)),
            ("a reference cycle", leaks(HolderKind::Cycle)),
            ("fragmentation", step_dies(fit()).stranded(300 * MIB)),
            ("another process", beside(&[(PID, LIVE + 500 * MIB), (999, 14 * GIB)])),
            ("a library", beside(&[(PID, 15 * GIB)])),
            ("hidden process ids", beside(&[(999, 15 * GIB)])),
            (
                "the job goes on",
                step_dies(fit()).ends(Status::Finished, Forward).shortage(|row| row.count = 3),
            ),
            ("the Tuner's trials", step_dies(stage(StageKind::Tune)).ends(Status::Finished, Forward)),
            ("the Tuner gives up", step_dies(stage(StageKind::Tune))),
            ("no allocator reported it", fit().ends(Status::Oom, Forward)),
        ],
    );
}

#[test]
fn another_failure_is_no_oom() {
    nothing(fit().limit(GIB).ends(Status::Failed, Forward));
}

#[test]
fn a_cause_is_at_least_a_tenth_of_the_tensors() {
    boundary("oom/fragmentation", from(LIVE / 10), |free| step_dies(fit()).stranded(free));
}

#[test]
fn a_context_of_one_and_a_half_gib_is_no_cause() {
    boundary("oom/outside_allocator", from(3 * GIB / 2 + LIVE / 10), |outside| {
        step_dies(fit()).nvml(LIVE, |_| vec![(PID, LIVE + outside)])
    });
}

#[test]
fn a_holder_is_named_from_a_quarter_of_the_tensors() {
    boundary("being kept", from(LIVE / 4), |bytes| keeping(fit(), bytes));
}

#[test]
fn the_optimizers_step_is_blamed_from_a_tenth_of_the_models_state() {
    boundary("in the optimizer's step", from(LIVE / 10), |bytes| dies(fit(), Optimizer, bytes, Parameters));
}

#[test]
fn fragmentation() {
    snapshot(
        "fragmentation",
        [
            ("a retry", retries(50 * MIB, 300 * MIB)),
            (
                "with expandable segments",
                retries(50 * MIB, 300 * MIB).settings(|row| row.expandable_segments = true),
            ),
            ("a failure that would have fitted", nearly_fits(40 * MIB)),
        ],
    );
}

fn nearly_fits(stranded: i64) -> MadeUp {
    let job = fit().limit(2 * LIVE).fails(LINE, Forward, 50 * MIB, &[block(FILLER, Activations, LIVE)]);
    job.stranded(stranded)
}

#[test]
fn a_retry_on_a_full_gpu_is_no_fragmentation() {
    nothing(retries(50 * MIB, MIB));
}

#[test]
fn free_memory_counts_if_it_covers_the_request_or_is_32_mib_and_would_have_done() {
    boundary(" fragmentation/", from(50 * MIB), |free| retries(50 * MIB, free));
    boundary(" fragmentation/", from(32 * MIB), nearly_fits);
}
