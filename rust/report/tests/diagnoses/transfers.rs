//! `hidden-transfer`.

use memprof_format::Direction::{DeviceToDevice, DeviceToHost, HostToDevice};
use memprof_format::{Bytes, Phase, StageKind};

use crate::expect::{boundary, findings, from, nothing, snapshot};
use crate::made_up::{KIB, MIB, MadeUp, STEPS, fit, script, stage};

const LINE: &str = "train.py:41";
const LIBRARY: &str = "site-packages/torchmetrics/checks.py:9";

fn in_phase(phase: Phase) -> MadeUp {
    fit().site(LINE, |row| row.phase = phase)
}

fn via(label: &str) -> MadeUp {
    fit().site(LINE, |row| row.via = Some(label.into()))
}

fn inside(file: &str, function: &str) -> MadeUp {
    fit().calls(LINE, file, function).waits(LINE, STEPS)
}

fn once_large() -> MadeUp {
    fit().copies(LINE, HostToDevice, 4).transfer(|row| row.bytes += Bytes(1000 * MIB))
}

#[test]
fn hidden_transfer() {
    let logged = fit().site(LINE, |row| row.via = Some("logging".into())).waits(LINE, STEPS);
    snapshot(
        "hidden-transfer",
        [
            ("item()", fit().copies(LINE, DeviceToHost, 4).waits(LINE, STEPS)),
            ("a large copy to the host", fit().copies(LINE, DeviceToHost, 8 * MIB)),
            ("a large upload", fit().copies(LINE, HostToDevice, 8 * MIB)),
            ("a small upload", fit().copies(LINE, HostToDevice, KIB)),
            ("in a library", fit().waits(LIBRARY, 3 * STEPS)),
            ("logging, wherever it is booked", logged.waits("[progress bar]", STEPS)),
            ("in a plain loop", script().copies(LINE, DeviceToHost, 4).waits(LINE, STEPS)),
            ("a plain loop's labels, perhaps", script().copies(LINE, HostToDevice, 8 * MIB)),
            ("in a model's library", fit().waits("site-packages/timm/layers/drop.py:9", STEPS)),
            ("a metric's checks", fit().waits(LIBRARY, STEPS).function(LIBRARY, "_binary_tensor_validation")),
            ("a distribution's checks", inside("/torch/distributions/distribution.py", "__init__")),
            ("inside a layer", inside("/torch/nn/utils/rnn.py", "pack_padded_sequence")),
            ("synchronize()", inside("/torch/cuda/__init__.py", "synchronize")),
            ("a number is logged", via("logging").copies(LINE, HostToDevice, 4).waits(LINE, STEPS)),
            ("the logger writes in every step", fit().copies("[logging]", DeviceToHost, 4)),
            ("some steps skip it", fit().waits(LINE, 16)),
            ("one step has nearly all of it", once_large()),
            ("only with the optimizer", in_phase(Phase::Optimizer).steps(5).waits(LINE, 5).steps(STEPS)),
            (
                "only in one of two stages",
                fit().waits(LINE, STEPS).and(fit().phase_peaks(Phase::Forward, |_| 0)),
            ),
            (
                "between the batches of a test",
                stage(StageKind::Test).site(LINE, |row| row.phase = Phase::Between).waits(LINE, STEPS),
            ),
            (
                "a recording that has no count of steps",
                fit().waits(LINE, 30).transfer(|row| {
                    (row.line_steps, row.line_least_count, row.line_least_bytes) = (None, None, None);
                }),
            ),
            ("only in validation", in_phase(Phase::Validation).waits(LINE, STEPS)),
        ],
    );
}

#[test]
fn the_batchs_upload_and_copies_on_the_gpu_are_not_hidden() {
    nothing(in_phase(Phase::Transfer).copies(LINE, HostToDevice, 8 * MIB));
    nothing(in_phase(Phase::Data).copies(LINE, HostToDevice, 8 * MIB));
    nothing(in_phase(Phase::Checkpoint).copies(LINE, DeviceToHost, 8 * MIB));
    nothing(fit().site(LINE, |row| row.via = Some("batch_to_device".into())).copies(LINE, HostToDevice, MIB));
    nothing(fit().copies(LINE, DeviceToDevice, 8 * MIB));
}

#[test]
fn a_line_is_reported_from_three_quarters_of_at_least_three_steps() {
    boundary("hidden-transfer", from(15), |count| fit().waits(LINE, count));
    boundary("hidden-transfer", from(3), |steps| fit().steps(steps).waits(LINE, steps));
}

#[test]
fn a_copy_is_large_from_1_mib_and_a_librarys_from_32_mib() {
    boundary("register_buffer", from(MIB), |bytes| fit().copies(LINE, HostToDevice, bytes));
    boundary("warning", from(32 * MIB), |bytes| fit().copies(LIBRARY, HostToDevice, bytes));
}

#[test]
fn many_calls_in_two_steps_are_not_in_every_step() {
    nothing(fit().waits(LINE, 50 * STEPS).transfer(|row| row.line_steps = Some(2)));
    boundary("In every step", from(STEPS), |count| fit().waits(LINE, count));
}

#[test]
fn what_runs_the_training_waits_by_design() {
    for label in ["fsdp", "ddp", "grad scaler", "backward"] {
        nothing(via(label).waits(LINE, STEPS));
    }
    nothing(inside("/torch/optim/lbfgs.py", "step"));
}

#[test]
fn a_plain_loops_later_batches_of_a_step_are_uploads_too() {
    const LATER: &str = "train.py:41#2";
    let job = |job: MadeUp| {
        let job =
            job.site(LINE, |row| row.phase = Phase::Data).site(LATER, |row| row.phase = Phase::Backward);
        job.copies(LINE, HostToDevice, 8 * MIB).copies(LATER, HostToDevice, 8 * MIB).waits(LATER, STEPS)
    };
    nothing(job(script()));
    assert!(findings(job(fit())).starts_with("warning"));
}

#[test]
fn a_wait_that_costs_nothing_comes_last_and_stays_out_of_the_overview() {
    let job = |each: i64| fit().waits(LIBRARY, STEPS).transfer(|row| row.blocked_ns = each * STEPS).report();
    assert_eq!([99_000, 101_000].map(|each| job(each).findings[0].negligible), [true, false]);
}
