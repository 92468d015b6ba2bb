//! Series whose verdict is known beforehand.

use memprof_format::{SiteId, Step};

use super::*;

const SITE: GrowthSite = GrowthSite { id: SiteId(2), in_validation: false };

/// `at` gives a step's live bytes, its live blocks and its batch's size.
fn verdict(steps: i64, epoch: i64, at: impl FnMut(i64) -> (i64, i64, i64)) -> Option<GrowthRow> {
    padded_verdict(steps, epoch, at, |_| 0)
}

/// `padding` gives what the allocator adds to a step's live bytes.
fn padded_verdict(
    steps: i64,
    epoch: i64,
    mut at: impl FnMut(i64) -> (i64, i64, i64),
    mut padding: impl FnMut(i64) -> i64,
) -> Option<GrowthRow> {
    let (mut growth, mut clock, mut rows) = (Growth::default(), GrowthClock::default(), Rows::default());
    let mut before = (0, 0, 0);
    for step in 0..steps {
        let (bytes, blocks, batch) = at(step);
        clock.end_batch(Step(step), false, Bytes(batch));
        // The site replaces all its blocks: one takes the bytes, and the others are empty.
        let padding = padding(step);
        for (size, padding, count) in
            [(before.0, before.2, -1), (0, 0, 1 - before.1), (bytes, padding, 1), (0, 0, blocks - 1)]
        {
            growth.hold(SITE, Bytes(size + padding), Bytes(padding), count);
        }
        before = (bytes, blocks, padding);
        growth.look(Device::Cpu, &clock, |_| false);
        clock.looked();
        growth.take_rows(Device::Cpu, &clock, true, &mut rows);
        if (step + 1) % epoch == 0 {
            clock.end_epoch(false);
        }
    }
    rows.growth.pop().filter(|row| row.state != GrowthState::Ended)
}

/// A site that holds `count` blocks of 100 bytes.
fn of_blocks(steps: i64, epoch: i64, mut count: impl FnMut(i64) -> i64) -> Option<GrowthRow> {
    verdict(steps, epoch, |step| {
        let count = count(step);
        (count * 100, count, 1)
    })
}

fn rate(row: &GrowthRow) -> f64 {
    row.recent_bytes.0 as f64 / row.recent_steps as f64
}

#[test]
fn a_steady_leak_has_its_exact_rate_at_every_length() {
    for steps in 4..300 {
        let row = of_blocks(steps, 1000, |step| step + 1).unwrap();
        assert_eq!((row.grown_bytes, row.first_step), (Bytes(steps * 100), Step(0)));
        assert_eq!(row.recent_bytes, Bytes(row.recent_steps * 100));
    }
}

#[test]
fn a_leak_that_is_late_or_seldom_has_its_own_rate() {
    let late = of_blocks(1000, 10_000, |step| 1 + (step - 899).max(0)).unwrap();
    assert_eq!(late.recent_bytes, Bytes(late.recent_steps * 100));
    let seldom = of_blocks(1020, 50, |step| step / 50).unwrap();
    assert_eq!(seldom.recent_bytes, Bytes(seldom.recent_steps * 2));
    assert!(seldom.outlived_an_epoch);
}

#[test]
fn growth_that_each_epoch_clears_is_reported_as_one_epochs() {
    for steps in 21..70 {
        let row = of_blocks(steps, 20, |step| step % 20 + 1).unwrap();
        assert_eq!((row.state, row.grown_bytes), (GrowthState::Cleared, Bytes(2000)), "{steps}");
    }
}

#[test]
fn warm_up_a_full_queue_and_a_window_are_not_growth() {
    for steps in 33..200 {
        assert_eq!(of_blocks(steps, 1000, |step| step.min(2) + 1), None);
        assert_eq!(of_blocks(steps, 1000, |step| (step + 1).min(30)), None);
        assert_eq!(of_blocks(steps, 40, |step| (step % 40 + 1).min(5)).filter(|_| steps % 40 > 7), None);
        assert_eq!(of_blocks(steps, 40, |step| step % 10 + 1), None);
    }
}

#[test]
fn a_block_that_follows_the_batchs_size_is_not_growth() {
    assert_eq!(verdict(100, 1000, |step| (step * step + 1, 1, step + 1)), None);
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let steps = random.i64(10..200);
        let follows = |_| {
            let length = random.i64(10..500);
            (length * 64, 1, length)
        };
        assert_eq!(verdict(steps, 16, follows), None, "{seed}");
    }
}

#[test]
fn one_block_that_is_concatenated_to_is_growth_whatever_the_batches() {
    for seed in 0..100 {
        let (mut random, mut total) = (fastrand::Rng::with_seed(seed), 0);
        let appended = |_| {
            let length = random.i64(90..=110);
            total += length;
            (total, 1, length)
        };
        assert!((95.0..105.0).contains(&rate(&verdict(200, 1000, appended).unwrap())), "{seed}");
    }
}

#[test]
fn the_allocators_padding_is_not_growth_and_hides_none() {
    for steps in 4..40 {
        assert_eq!(padded_verdict(steps, 1000, |_| (10_000, 5, 1), |step| step), None);
    }
    let mut random = fastrand::Rng::with_seed(0);
    let appended = padded_verdict(200, 1000, |step| (100 * (step + 1), 1, 1), |_| random.i64(0..50));
    assert!((95.0..105.0).contains(&rate(&appended.unwrap())));
}

#[test]
fn a_cache_that_has_nearly_filled_is_not_growth() {
    for seed in 0..100 {
        let (mut random, mut keys) = (fastrand::Rng::with_seed(seed), std::collections::BTreeSet::new());
        let cached = |_| {
            keys.insert(random.u8(..100));
            keys.len().try_into().unwrap()
        };
        assert_eq!(of_blocks(800, 1000, cached), None, "{seed}");
    }
}
