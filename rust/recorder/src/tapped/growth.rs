//! Tells the sites that keep growing from those that only warm up, fill, vary or cycle.
//!
//! A site's live blocks are looked at when each batch ends. A climb is a series of new highs. It
//! is growth once it has risen a few times, while it goes on rising at about its earlier pace, and
//! if it has passed what the same site has released before. Each site keeps a few dozen points.

use memprof_format::tables::{GrowthRow, GrowthState};
use memprof_format::{Bytes, Device, Phase, Step};
use rustc_hash::FxHashMap;

use crate::sites::Site;

/// Warm-up and lazy state are over within three steps.
const MIN_RISES: i64 = 4;
const MAX_POINTS: usize = 32;

/// Live bytes and blocks.
pub type Live = (Bytes, i64);

/// Training and validation take turns, and neither is idle for standing still while the other runs.
#[derive(Clone, Copy, Default)]
struct Clock {
    batches: i64,
    epochs: i64,
}

/// Where the job is.
#[derive(Clone, Copy, Default)]
pub struct Time {
    step: Step,
    /// Of the stage's own batches, and of validation inside a fit.
    clocks: [Clock; 2],
    last_batch: [Bytes; 2],
    /// The batch was larger than the one before, which explains a larger block.
    batch_grew: bool,
    /// An epoch or a validation has ended since the last look.
    at_boundary: bool,
}

impl Time {
    pub fn end_batch(&mut self, step: Step, validating: bool, batch: Bytes) {
        let clock = usize::from(validating);
        self.step = step;
        self.clocks[clock].batches += 1;
        self.batch_grew = batch > std::mem::replace(&mut self.last_batch[clock], batch);
    }

    pub fn end_epoch(&mut self, validating: bool) {
        self.clocks[usize::from(validating)].epochs += 1;
        self.at_boundary = true;
    }

    pub fn looked(&mut self) {
        (self.at_boundary, self.batch_grew) = (false, false);
    }

    pub fn batches(&self) -> i64 {
        self.clocks[0].batches + self.clocks[1].batches
    }

    fn validates(&self, site: Site) -> bool {
        site.phase == Phase::Validation && self.clocks[1].batches > 0
    }

    fn of(&self, site: Site) -> Clock {
        self.clocks[usize::from(self.validates(site))]
    }
}

#[derive(Clone, Copy)]
struct Point {
    batch: i64,
    bytes: Bytes,
    /// The longest wait for a rise since the point before.
    longest_wait: i64,
}

struct Climb {
    base: Live,
    high: Live,
    steps: (Step, Step),
    epochs: (i64, i64),
    rises: i64,
    dips: i64,
    /// Since the last rise, blocks have been replaced, as those of a full queue are.
    turned_over: bool,
    /// Every `stride`th rise, and then the last.
    points: Vec<Point>,
    stride: i64,
    last: Point,
}

impl Climb {
    fn new(base: Live, live: Live, step: Step, clock: Clock) -> Self {
        let last = Point { batch: clock.batches, bytes: live.0, longest_wait: 0 };
        let (steps, epochs) = ((step, step), (clock.epochs, clock.epochs));
        Self {
            base,
            high: live,
            steps,
            epochs,
            rises: 1,
            dips: 0,
            turned_over: false,
            points: Vec::new(),
            stride: 1,
            last,
        }
    }

    /// `counts` is false for a rise that the batch explains.
    fn rise(&mut self, live: Live, step: Step, clock: Clock, counts: bool) {
        let mut longest_wait = clock.batches - self.last.batch;
        // What an epoch's end adds after the last batch is part of that batch's rise.
        if longest_wait > 0 && counts && (self.rises - 1) % self.stride == 0 {
            self.points.push(self.last);
        } else {
            longest_wait = longest_wait.max(self.last.longest_wait);
        }
        if self.points.len() > MAX_POINTS {
            let join = |pair: &[Point]| Point {
                longest_wait: pair.iter().map(|point| point.longest_wait).max().unwrap_or(0),
                ..pair[pair.len() - 1]
            };
            self.points = self.points[..1].chunks(1).chain(self.points[1..].chunks(2)).map(join).collect();
            self.stride *= 2;
        }
        self.rises += i64::from(counts && clock.batches > self.last.batch);
        self.last = Point { batch: clock.batches, bytes: live.0, longest_wait };
        self.turned_over = false;
        self.high = (self.high.0.max(live.0), self.high.1.max(live.1));
        (self.steps.1, self.epochs.1) = (step, clock.epochs);
    }

    fn has_fallen_to(&self, live: Live) -> bool {
        live.0 * 2 <= self.base.0 + self.high.0 && live.1 * 2 <= self.base.1 + self.high.1
    }

    /// The bytes and the batches of the later half of the rises, if it is still going at `now`.
    fn pace(&self, now: i64) -> Option<(Bytes, i64)> {
        if self.rises < MIN_RISES || self.rises < self.dips {
            return None;
        }
        let half = self.points.len() / 2;
        let (first, middle) = (self.points.first()?, self.points[half]);
        let wait =
            self.points[half + 1..].iter().chain([&self.last]).map(|point| point.longest_wait).max()?;
        // Growth that merely pauses, for another loader's batches say, is still there.
        let pause = if self.turned_over { 0 } else { (self.last.batch - first.batch) / 3 };
        let patience = pause.max(if wait == 1 { 1 } else { wait * 2 });
        let (bytes, batches) = (self.last.bytes - middle.bytes, self.last.batch - middle.batch);
        // A cache that is filling finds ever fewer things to add.
        let rises_before = i64::try_from(half).ok()? * self.stride;
        let slowing =
            (self.rises - 1 - rises_before) * (middle.batch - first.batch) * 3 < rises_before * batches;
        (now - self.last.batch <= patience && !slowing && bytes > Bytes::ZERO).then_some((bytes, batches))
    }
}

#[derive(Default)]
struct Track {
    live: Live,
    climb: Option<Climb>,
    /// The highest level from which the site has come down inside an epoch.
    released: Bytes,
    /// The largest growth that an epoch's end has cleared.
    cleared: Option<GrowthRow>,
    written: Option<GrowthRow>,
    rises_at_last_walk: i64,
}

impl Track {
    fn look(&mut self, device: Device, site: Site, live: Live, time: &Time) {
        let (before, clock) = (std::mem::replace(&mut self.live, live), time.of(site));
        let Some(climb) = &mut self.climb else {
            self.climb = (live > before).then(|| Climb::new(before, live, time.step, clock));
            return;
        };
        if live.1 > climb.high.1 || live.0 > climb.high.0 {
            climb.rise(live, time.step, clock, live.1 > climb.high.1 || !time.batch_grew);
        } else if climb.has_fallen_to(live) {
            let high = climb.high.0;
            if !time.at_boundary {
                (self.released, self.cleared) = (self.released.max(high), None);
            } else if let Some(row) = self.growing(device, site, time)
                && self.cleared.as_ref().is_none_or(|cleared| row.grown_bytes > cleared.grown_bytes)
            {
                self.cleared = Some(GrowthRow { state: GrowthState::Cleared, ..row });
            }
            // What is left after an epoch's end is the start of the next epoch's climb.
            let restarts = time.at_boundary && live.1 > 0;
            self.climb = restarts.then(|| Climb::new((Bytes::ZERO, 0), live, time.step, clock));
        } else if live.1 < before.1 || (live.1 == before.1 && live.0 < before.0) {
            climb.dips += 1;
            climb.turned_over = true;
        }
    }

    fn growing(&self, device: Device, site: Site, time: &Time) -> Option<GrowthRow> {
        let climb = self.climb.as_ref().filter(|climb| climb.high.0 * 2 > self.released * 3)?;
        let (recent_bytes, recent_steps) = climb.pace(time.of(site).batches)?;
        Some(GrowthRow {
            device,
            site: site.id,
            state: GrowthState::Growing,
            first_step: climb.steps.0,
            last_step: climb.steps.1,
            in_validation: time.validates(site),
            outlived_an_epoch: climb.epochs.1 > climb.epochs.0,
            rises: climb.rises,
            grown_bytes: climb.high.0 - climb.base.0,
            grown_blocks: climb.high.1 - climb.base.1,
            recent_bytes,
            recent_steps,
        })
    }

    fn verdict(&self, device: Device, site: Site, time: &Time) -> Option<GrowthRow> {
        let passes = |row: &GrowthRow| {
            self.cleared.as_ref().is_none_or(|cleared| row.grown_bytes * 2 > cleared.grown_bytes * 3)
        };
        self.growing(device, site, time).filter(passes).or_else(|| self.cleared.clone())
    }
}

#[derive(Default)]
pub struct Growth {
    tracks: FxHashMap<Site, Track>,
    /// The sites that have ever risen often enough to be judged.
    judged: Vec<Site>,
}

impl Growth {
    /// Takes the sites whose live blocks have changed. Returns whether one of them is growing, and
    /// has risen twice as often as when its holder was last looked for.
    pub fn look(&mut self, device: Device, time: &Time, changed: impl Iterator<Item = (Site, Live)>) -> bool {
        let mut wants_walk = false;
        // Adopted blocks were there all along, whenever they are first seen.
        for (site, live) in changed.filter(|(site, _)| *site != Site::BEFORE_RECORDING) {
            let track = self.tracks.entry(site).or_default();
            if live == track.live {
                track.climb.iter_mut().for_each(|climb| climb.turned_over = true);
                continue;
            }
            track.look(device, site, live, time);
            let rises = track.climb.as_ref().map_or(0, |climb| climb.rises);
            if rises >= MIN_RISES && track.rises_at_last_walk == 0 {
                track.rises_at_last_walk = 1;
                self.judged.push(site);
            }
            wants_walk |=
                rises >= track.rises_at_last_walk * 2 && track.growing(device, site, time).is_some();
        }
        wants_walk
    }

    /// The sites that are growing now, with what each has gained.
    pub fn growing(&self, device: Device, time: &Time) -> impl Iterator<Item = (Site, Bytes)> {
        let gained =
            move |site: &Site| Some((*site, self.tracks[site].growing(device, *site, time)?.grown_bytes));
        self.judged.iter().filter_map(gained)
    }

    pub fn walked(&mut self) {
        for site in &self.judged {
            if let Some(Track { climb: Some(climb), rises_at_last_walk, .. }) = self.tracks.get_mut(site) {
                *rises_at_last_walk = climb.rises.max(*rises_at_last_walk);
            }
        }
    }

    /// The verdicts that have changed: at all, or without `all` by more than a sixteenth.
    pub fn take_rows(&mut self, device: Device, time: &Time, all: bool, rows: &mut Vec<GrowthRow>) {
        for &site in &self.judged {
            let Some(track) = self.tracks.get_mut(&site) else { continue };
            let ended = || track.written.clone().map(|row| GrowthRow { state: GrowthState::Ended, ..row });
            let Some(row) = track.verdict(device, site, time).or_else(ended) else { continue };
            let stale = |written: &GrowthRow| {
                written.state != row.state || row.rises * 16 > written.rises * 17 || (all && *written != row)
            };
            if track.written.as_ref().is_none_or(stale) {
                track.written = Some(row.clone());
                rows.push(row);
            }
        }
    }
}

#[cfg(test)]
#[path = "growth_test.rs"]
mod tests;
