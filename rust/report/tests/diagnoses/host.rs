//! `shared-memory` and `worker-growth`.

use memprof_format::Bytes;
use memprof_format::tables::HolderKind::{Objects, Shared};
use memprof_format::tables::{Contents, ProcessMemory};

use crate::expect::{below, boundary, from, nothing, snapshot};
use crate::made_up::{GIB, KIB, MIB, MadeUp, fit};

/// Two walks, after 8 and 16 batches, find that many tensors from workers in a list.
fn keeps(early: i64, late: i64) -> MadeUp {
    let holds = |job: MadeUp, count| job.holds(Shared, "model.labels[*]", "[dataloader]", count, count * KIB);
    holds(holds(fit().on_cpu().walk(8), early).walk(16), late)
}

fn descriptors(job: MadeUp, opened: impl Fn(i64) -> i64) -> MadeUp {
    job.host(|step, row| {
        (row.process.open_descriptors, row.descriptor_limit) = (Some(40 + opened(step)), Some(1024));
    })
}

fn shared_bytes(mapped: impl Fn(i64) -> i64, used: impl Fn(i64) -> i64) -> MadeUp {
    fit().on_cpu().host(|step, row| {
        row.process.shared_bytes = Some(Bytes(mapped(step)));
        (row.shm_used_bytes, row.shm_limit_bytes) = (Some(Bytes(used(step))), Some(Bytes(GIB)));
    })
}

#[test]
fn shared_memory() {
    let rising = |step| step * 10 * MIB;
    snapshot(
        "shared-memory",
        [
            ("a list of tensors from workers", keeps(8, 16)),
            ("that list, and a limit on descriptors", descriptors(keeps(8, 16), |step| step)),
            ("descriptors alone", descriptors(fit().on_cpu(), |step| step * 4)),
            ("shared memory alone", shared_bytes(rising, rising)),
        ],
    );
}

#[test]
fn a_list_that_stands_still_and_another_jobs_shared_memory_are_healthy() {
    nothing(keeps(16, 16));
    nothing(shared_bytes(|_| MIB, |step| step * 10 * MIB));
}

#[test]
fn kept_tensors_count_from_8_while_they_grow_and_warn_from_256() {
    boundary("shared-memory", from(8), |late| keeps(2, late));
    boundary("shared-memory", below(51), |early| keeps(early, 80));
    boundary("shared-memory", from(2048), |count| keeps(count, count));
    boundary("warning", from(256), |late| keeps(100, late));
}

#[test]
fn a_rise_counts_from_32_descriptors_or_32_mib_beyond_two_jumps() {
    boundary("shared-memory", from(32), |third| descriptors(fit().on_cpu(), |step| step / 5 * third));
    boundary("shared-memory", from(32 * MIB), |third| {
        shared_bytes(|step| step / 5 * third, |step| step / 5 * third)
    });
}

/// Two workers each gain `private(step)`, and the rank `parent(step)`.
fn workers(private: impl Fn(i64) -> i64, parent: impl Fn(i64) -> i64) -> MadeUp {
    fit().on_cpu().host(|step, row| {
        let private_bytes = Some(Bytes(100 * MIB + private(step)));
        row.workers =
            [1, 2].map(|pid| ProcessMemory { pid, private_bytes, ..ProcessMemory::default() }).into();
        row.process.rss_bytes = Some(Bytes(GIB + parent(step)));
    })
}

#[test]
fn worker_growth() {
    let growing = || workers(|step| step * 10 * MIB, |_| 0);
    snapshot(
        "worker-growth",
        [
            ("no container is known", growing()),
            (
                "a cache that a worker found in itself",
                growing()
                    .gains(|step| step * 10 * MIB)
                    .census(10, Contents::Objects, "dataset.cache[*]")
                    .share(|row| row.worker = Some(1))
                    .traced("dataset.cache[*]", "data.py:12")
                    .footprints(|row| row.gained_bytes = Bytes::ZERO),
            ),
            (
                "a list of paths",
                growing().holds(Objects, "loader.dataset.paths", "[dataloader]", 1_000_000, 0),
            ),
        ],
    );
}

#[test]
fn workers_that_only_start_up_are_healthy() {
    nothing(workers(|step| step.min(4) * 50 * MIB, |_| 0));
}

#[test]
fn a_worker_counts_from_16_mib_beyond_two_jumps_and_twice_the_ranks_rise() {
    boundary("worker-growth", from(16 * MIB), |third| workers(|step| step / 5 * third, |_| 0));
    boundary("worker-growth", below(75 * MIB), |parent| {
        workers(|step| step * 10 * MIB, |step| step / 10 * parent)
    });
}

#[test]
fn a_rise_in_descriptors_warns_from_256_even_with_no_limit_in_sight() {
    boundary("warning", from(256), |total| {
        fit().on_cpu().host(|step, row| row.process.open_descriptors = Some(total * step / 19))
    });
}

#[test]
fn each_workers_first_two_batches_are_no_growth() {
    boundary("worker-growth", from(4), |first| workers(|step| (step - first).clamp(0, 3) * 50 * MIB, |_| 0));
}
