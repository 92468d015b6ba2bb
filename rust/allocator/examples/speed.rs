//! Times the model on a made-up training step: `cargo run --release -p memprof-allocator --example speed`.

use std::hint::black_box;
use std::time::Instant;

use memprof_allocator::{Allocator, Ties};

const OPERATORS: usize = 5000;
const REPEATS: usize = 100;

/// Each forward operator has a temporary and saves its output. Backward frees those, the last first.
fn step(allocator: &mut Allocator, sizes: &[u64]) -> usize {
    let mut saved = Vec::with_capacity(sizes.len());
    for &size in sizes {
        let temporary = allocator.allocate(size / 2, 0).unwrap();
        saved.push(allocator.allocate(size, 0).unwrap());
        allocator.free(temporary.address);
    }
    for block in saved.iter().rev() {
        let gradient = allocator.allocate(block.bytes, 0).unwrap();
        allocator.free(block.address);
        allocator.free(gradient.address);
    }
    sizes.len() * 6
}

/// The shortest of many runs, in nanoseconds, since other processes only ever add to the time.
fn fastest(mut action: impl FnMut()) -> f64 {
    let times = (0..REPEATS).map(|_| {
        let start = Instant::now();
        action();
        start.elapsed().as_secs_f64() * 1e9
    });
    times.fold(f64::INFINITY, f64::min)
}

fn main() {
    let mut random = fastrand::Rng::with_seed(0);
    let layer: Vec<_> = (0..40).map(|_| random.u64(2..5) << random.u32(9..24)).collect();
    let sizes: Vec<_> = layer.into_iter().cycle().take(OPERATORS).collect();
    for settings in ["", "max_split_size_mb:20", "expandable_segments:True"] {
        let empty = Allocator::new(settings.parse().unwrap(), Ties::OldestSegment, None);
        let mut warm = empty.clone();
        let events = step(&mut warm, &sizes) as f64;
        let [first, later] =
            [&empty, &warm].map(|from| fastest(|| _ = step(&mut from.clone(), &sizes)) / events);
        let clone = fastest(|| _ = black_box(warm.clone())) / 1e3;
        let gib = warm.reserved() >> 30;
        println!(
            "`{settings}`, {gib} GiB: {first:.0} ns an event at first, {later:.0} later; a clone {clone:.0} us"
        );
    }
}
