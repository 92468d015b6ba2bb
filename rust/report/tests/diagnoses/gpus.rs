//! `outside-allocator` and `stray-device`.

use memprof_format::Category::{Gradients, Parameters, Retained};
use memprof_format::Device;
use memprof_format::Phase::Forward;
use memprof_format::tables::HolderKind;

use crate::expect::{above, boundary, from, nothing, snapshot};
use crate::made_up::{GIB, MIB, MadeUp, PID, block, fit};

const RESERVED: i64 = GIB;
const CONTEXT: i64 = 500 * MIB;

fn outside(bytes: impl Fn(i64) -> i64) -> MadeUp {
    fit().nvml(RESERVED, |step| vec![(PID, RESERVED + bytes(step))])
}

pub fn beside_another_process(bytes: i64) -> MadeUp {
    fit().nvml(RESERVED, |_| vec![(PID, RESERVED + CONTEXT), (999, bytes)])
}

#[test]
fn outside_allocator() {
    snapshot(
        "outside-allocator",
        [
            ("a library's pool", outside(|_| 3 * GIB)),
            ("a pool that grows", outside(|step| CONTEXT + step * 10 * MIB)),
            ("a small process", beside_another_process(300 * MIB)),
            ("a large process", beside_another_process(4 * GIB)),
            ("hidden process ids", fit().nvml(RESERVED, |_| vec![(999, 4 * GIB)])),
        ],
    );
}

#[test]
fn a_context_that_loads_kernels_twice_is_healthy() {
    nothing(outside(|step| CONTEXT + step / 8 * 200 * MIB));
}

#[test]
fn a_rank_with_peers_may_hold_more_outside_the_allocator() {
    boundary("/own", above(3 * GIB / 2), |bytes| outside(|_| bytes));
    boundary("/own", above(4 * GIB), |bytes| outside(|_| bytes).and(fit().rank(1)));
}

#[test]
fn growth_outside_the_allocator_counts_from_64_mib_beyond_two_jumps() {
    boundary("/growing", from(64 * MIB), |third| outside(|step| CONTEXT + step / 5 * third));
}

#[test]
fn other_processes_count_from_256_mib_and_warn_from_2_gib_or_a_tenth_of_the_card() {
    boundary("/other_processes", from(256 * MIB), beside_another_process);
    boundary("warning", above(16 * GIB / 10), beside_another_process);
    boundary("warning", from(2 * GIB), |bytes| beside_another_process(bytes).card(80 * GIB));
}

/// Rank 0's GPU also lists `guests`.
fn two_ranks(guests: &[(i64, i64)]) -> MadeUp {
    let first = fit().nvml(RESERVED, |_| [&[(PID, RESERVED + CONTEXT)], guests].concat());
    first.and(fit().rank(1).nvml(RESERVED, |_| vec![(PID + 1, RESERVED + CONTEXT)]))
}

#[test]
fn stray_device() {
    let tensors = |job: MadeUp| {
        let job = job.on(Device::Cuda(0)).peak(Forward, &[block("load.py:5", Retained, 64 * MIB)]);
        job.made("load.py:5", 1, 64 * MIB).holds(HolderKind::Other, "weights", "load.py:5", 1, 64 * MIB)
    };
    snapshot(
        "stray-device",
        [
            ("a context", two_ranks(&[(PID + 1, CONTEXT)])),
            ("tensors", tensors(two_ranks(&[(PID + 1, CONTEXT + 64 * MIB)]))),
            ("tensors, without NVML", tensors(fit().and(fit().rank(1)))),
        ],
    );
}

#[test]
fn ranks_on_their_own_gpus_and_a_model_that_is_spread_out_do_not_stray() {
    nothing(two_ranks(&[]));
    let layers = [block("init.py:3", Parameters, MIB), block("[backward]", Gradients, MIB)];
    nothing(two_ranks(&[(PID + 1, CONTEXT)]).on(Device::Cuda(0)).peak(Forward, &layers));
}

#[test]
fn what_is_loaded_in_the_first_two_steps_is_no_growth() {
    boundary("/growing", from(2), |first| outside(|step| CONTEXT + (step - first).clamp(0, 3) * 100 * MIB));
}
