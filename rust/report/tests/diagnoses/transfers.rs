//! `hidden-transfer`.

use memprof_format::Direction::{DeviceToDevice, DeviceToHost, HostToDevice};
use memprof_format::Phase;

use crate::expect::{boundary, from, nothing, snapshot};
use crate::made_up::{KIB, MIB, MadeUp, STEPS, fit};

const LINE: &str = "train.py:41";
const LIBRARY: &str = "site-packages/torchmetrics/checks.py:9";

fn in_phase(phase: Phase) -> MadeUp {
    fit().site(LINE, |row| row.phase = phase)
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
fn every_step_means_three_quarters_of_at_least_three() {
    boundary("hidden-transfer", from(15), |count| fit().waits(LINE, count));
    boundary("hidden-transfer", from(3), |steps| fit().steps(steps).waits(LINE, steps));
}

#[test]
fn a_copy_is_large_from_1_mib_and_a_librarys_from_32_mib() {
    boundary("register_buffer", from(MIB), |bytes| fit().copies(LINE, HostToDevice, bytes));
    boundary("warning", from(32 * MIB), |bytes| fit().copies(LIBRARY, HostToDevice, bytes));
}
