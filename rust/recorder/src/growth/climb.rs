//! A series of new highs in one site's live blocks, kept as a few dozen points however long it is.

use memprof_format::{Bytes, Step};

use super::Live;
use super::clock::LoopCount;

/// Warm-up and lazy state are over within three steps.
pub const MIN_RISES: i64 = 4;
const MAX_POINTS: usize = 32;
/// A climb may pause for one part in this many of its length, as it does for another loader's batches.
const LONGEST_PAUSE_PARTS: i64 = 3;
/// A climb whose rises have become this many times rarer is a cache that is nearly full.
const SLOWDOWN_OF_A_CACHE: i64 = 3;

#[derive(Clone, Copy)]
struct Rise {
    batch: i64,
    bytes: Bytes,
    /// The longest wait for a rise since the point before.
    longest_wait: i64,
}

pub struct Climb {
    pub base: Live,
    pub high: Live,
    /// The first and the last step with a rise, and their epochs.
    pub steps: (Step, Step),
    epochs: (i64, i64),
    pub rises: i64,
    dips: i64,
    /// Since the last rise, blocks have been replaced, as those of a full queue are.
    turned_over: bool,
    /// Every `stride`th rise before the last.
    points: Vec<Rise>,
    stride: i64,
    last: Rise,
}

impl Climb {
    pub fn new(base: Live, live: Live, step: Step, count: LoopCount) -> Self {
        Self {
            base,
            high: live,
            steps: (step, step),
            epochs: (count.epochs, count.epochs),
            rises: 1,
            dips: 0,
            turned_over: false,
            points: Vec::new(),
            stride: 1,
            last: Rise { batch: count.batches, bytes: live.bytes, longest_wait: 0 },
        }
    }

    /// `counts` is false for a rise that a larger batch explains.
    pub fn rise(&mut self, live: Live, step: Step, count: LoopCount, counts: bool) {
        let mut longest_wait = count.batches - self.last.batch;
        // What an epoch's end adds after the last batch is part of that batch's rise.
        if longest_wait > 0 && counts && (self.rises - 1) % self.stride == 0 {
            self.points.push(self.last);
        } else {
            longest_wait = longest_wait.max(self.last.longest_wait);
        }
        if self.points.len() > MAX_POINTS {
            self.thin();
        }
        self.rises += i64::from(counts && count.batches > self.last.batch);
        self.last = Rise { batch: count.batches, bytes: live.bytes, longest_wait };
        self.turned_over = false;
        self.high =
            Live { bytes: self.high.bytes.max(live.bytes), blocks: self.high.blocks.max(live.blocks) };
        (self.steps.1, self.epochs.1) = (step, count.epochs);
    }

    /// Keeps the first point, and joins the others in pairs.
    fn thin(&mut self) {
        let join = |pair: &[Rise]| Rise {
            longest_wait: pair.iter().map(|point| point.longest_wait).max().unwrap_or(0),
            ..pair[pair.len() - 1]
        };
        self.points = self.points[..1].chunks(1).chain(self.points[1..].chunks(2)).map(join).collect();
        self.stride *= 2;
    }

    /// Whether it has risen on both sides of an epoch's end.
    pub fn outlived_an_epoch(&self) -> bool {
        self.epochs.1 > self.epochs.0
    }

    /// The site has released some blocks and made as many.
    pub fn turn_over(&mut self) {
        self.turned_over = true;
    }

    pub fn dip(&mut self) {
        self.dips += 1;
        self.turned_over = true;
    }

    /// Whether the site has given back half of what it gained, which ends the climb.
    pub fn has_fallen_to(&self, live: Live) -> bool {
        live.bytes * 2 <= self.base.bytes + self.high.bytes
            && live.blocks * 2 <= self.base.blocks + self.high.blocks
    }

    /// The bytes and the batches of the later half of the rises, if the climb is still going at batch `now`.
    pub fn pace(&self, now: i64) -> Option<(Bytes, i64)> {
        if self.rises < MIN_RISES || self.rises < self.dips {
            return None;
        }
        let half = self.points.len() / 2;
        let (first, middle) = (self.points.first()?, self.points[half]);
        let wait =
            self.points[half + 1..].iter().chain([&self.last]).map(|point| point.longest_wait).max()?;
        let pause = if self.turned_over { 0 } else { (self.last.batch - first.batch) / LONGEST_PAUSE_PARTS };
        // A site that rises in every batch has stopped when it misses two. An irregular one gets twice
        // its longest wait.
        let patience = pause.max(if wait == 1 { 1 } else { wait * 2 });
        let (bytes, batches) = (self.last.bytes - middle.bytes, self.last.batch - middle.batch);
        let early_rises = i64::try_from(half).ok()? * self.stride;
        let late_rises = self.rises - 1 - early_rises;
        let slowing = late_rises * (middle.batch - first.batch) * SLOWDOWN_OF_A_CACHE < early_rises * batches;
        (now - self.last.batch <= patience && !slowing && bytes > Bytes::ZERO).then_some((bytes, batches))
    }
}
