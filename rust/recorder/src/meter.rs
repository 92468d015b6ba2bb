//! One device, measured by the tap or by torch's counters.

use memprof_format::tables::AllocatorRow;
use memprof_format::{Bytes, Device, Micros, Phase, Step};
use memprof_tap::Totals;

use crate::Position;
use crate::counters::Counters;
use crate::outbox::Outbox;
use crate::shortages::{Request, Shortages};
use crate::sites::Site;
use crate::tally::Tally;
use crate::tapped::{Collection, Tapped, Time};

/// One reading of the statistics of torch's CUDA allocator.
#[derive(Clone, Copy, Debug, Default)]
pub struct AllocatorStats {
    pub allocated: Bytes,
    pub reserved: Bytes,
    pub peak_reserved: Bytes,
    pub inactive_split: Bytes,
    pub retries: i64,
    pub ooms: i64,
}

enum Gauge {
    Tap(Box<Tapped>),
    Counters(Counters),
}

pub struct Meter {
    pub device: Device,
    pub uuid: Option<String>,
    pub events: u64,
    gauge: Gauge,
    tally: Tally,
    shortages: Shortages,
    reserved: Bytes,
    /// Counts the changes of `reserved`, so that a reader can tell that it held still.
    pub reserved_changes: u64,
    /// The latest NVML sample since which `reserved` has not been seen to change.
    pub paired_sample: Option<Micros>,
    /// What NVML last said is in use on the card.
    pub device_used: Option<Bytes>,
}

impl Meter {
    pub fn tapped(device: Device, position: Position, phase: Phase) -> Self {
        let mut meter = Self { gauge: Gauge::Tap(Box::default()), ..Self::counted(device) };
        meter.open_step(position, phase, Micros::now());
        meter
    }

    pub fn counted(device: Device) -> Self {
        Self {
            device,
            uuid: None,
            events: 0,
            gauge: Gauge::Counters(Counters::default()),
            tally: Tally::default(),
            shortages: Shortages::default(),
            reserved: Bytes::ZERO,
            reserved_changes: 0,
            paired_sample: None,
            device_used: None,
        }
    }

    pub fn blocks(&mut self) -> Option<&mut Tapped> {
        match &mut self.gauge {
            Gauge::Tap(tapped) => Some(tapped),
            Gauge::Counters(_) => None,
        }
    }

    pub fn open_step(&mut self, position: Position, phase: Phase, now: Micros) {
        if let Some(tapped) = self.blocks() {
            tapped.open_step(position.step);
        }
        self.open_phase(phase, now);
    }

    pub fn open_phase(&mut self, phase: Phase, now: Micros) {
        let total = match &mut self.gauge {
            Gauge::Tap(tapped) => {
                tapped.open_phase(phase);
                Some(tapped.total())
            }
            Gauge::Counters(counters) => counters.total(),
        };
        if let Some(total) = total {
            self.tally.open(phase, now, total);
        }
        if self.blocks().is_some_and(|tapped| tapped.is_sampled()) {
            self.tally.mark_sampled(phase);
        }
    }

    pub fn set_sampled(&mut self, phase: Phase, sampled: bool) {
        if let Some(tapped) = self.blocks() {
            tapped.set_sampled(sampled);
            self.tally.mark_sampled(phase);
        }
    }

    /// The figures for a logger, by name. The peaks are those since the last call, where they are exact.
    pub fn take_series(&mut self) -> Vec<(String, Bytes)> {
        let allocated = match &self.gauge {
            Gauge::Tap(tapped) => Some(tapped.total()),
            Gauge::Counters(counters) => counters.total(),
        };
        let reserved = (self.reserved_changes > 0).then_some(self.reserved);
        let (peak, phases) = self.tally.take_recent();
        let figures = [
            ("peak", peak),
            ("allocated", allocated),
            ("reserved", reserved),
            ("device_used", self.device_used),
        ];
        let figures = figures.into_iter().filter_map(|(name, bytes)| Some((name.to_owned(), bytes?)));
        figures.chain(phases.into_iter().map(|(phase, bytes)| (format!("peak_{phase}"), bytes))).collect()
    }

    pub fn end_step(&mut self, position: Position, outbox: &mut Outbox) {
        outbox.phases.extend(self.tally.take_rows(self.device, position));
        if let Gauge::Tap(tapped) = &mut self.gauge {
            tapped.end_step();
            outbox.site_live.extend(tapped.totals.take_live_rows(self.device, position));
        }
    }

    /// Hands over the highest peak if it changed, and with `all` every peak and total that did.
    pub fn take_rows(&mut self, all: bool, time: &Time, outbox: &mut Outbox) {
        if let Gauge::Tap(tapped) = &mut self.gauge {
            outbox.peaks.extend(tapped.peaks.take_rows(self.device, all));
            self.shortages.take_rows(self.device, tapped.peaks.take_failure(), &mut outbox.shortages);
            tapped.growth.take_rows(self.device, time, all, &mut outbox.growth);
            tapped.collected.take_rows(self.device, &tapped.totals, all, &mut outbox.collected);
            if all {
                outbox.site_totals.extend(tapped.totals.take_total_rows(self.device));
            }
        }
    }

    pub fn allocate(&mut self, step: Step, address: usize, size: Bytes, site: Site, torch: Option<Totals>) {
        if let Some(Totals { allocated, reserved }) =
            torch.filter(|torch| self.reserved != torch.reserved.into())
        {
            let request =
                Request { step, site, size, allocated: allocated.into(), reserved: Some(reserved.into()) };
            self.shortages.reserve_moved(request, self.reserved);
        }
        self.change(site.phase, torch, |tapped, total| {
            tapped.allocate(site.phase, address, size, site, total);
            size
        });
    }

    pub fn fail(&mut self, step: Step, size: Bytes, site: Site, torch: Option<Totals>) {
        let reserved = torch.map(|torch| torch.reserved.into());
        if let Some(reserved) = reserved {
            self.see_reserved(reserved);
        }
        if let Gauge::Tap(tapped) = &mut self.gauge {
            tapped.fail(torch.map(|torch| torch.allocated.into()));
            self.shortages
                .fail(self.device, Request { step, site, size, allocated: tapped.total(), reserved });
        }
    }

    pub fn free(
        &mut self,
        phase: Phase,
        address: usize,
        site: impl FnOnce() -> Site,
        collection: Option<Collection>,
        torch: Option<Totals>,
    ) {
        self.change(phase, torch, |tapped, total| {
            Bytes::ZERO - tapped.free(phase, address, site, collection, total)
        });
    }

    /// An adopted block raises the total, but is not growth.
    pub fn adopt(&mut self, phase: Phase, address: usize, size: Bytes, site: Site) {
        self.change(phase, None, |tapped, _| {
            tapped.adopt(phase, address, size, site);
            Bytes::ZERO
        });
    }

    fn change(
        &mut self,
        phase: Phase,
        torch: Option<Totals>,
        apply: impl FnOnce(&mut Tapped, Option<Bytes>) -> Bytes,
    ) {
        if let Some(torch) = torch {
            self.events += 1;
            self.see_reserved(torch.reserved.into());
        }
        if let Gauge::Tap(tapped) = &mut self.gauge {
            let net = apply(tapped, torch.map(|torch| torch.allocated.into()));
            self.tally.count(phase, net, tapped.total(), Some(tapped.total()));
        }
    }

    pub fn read_counters(&mut self, phase: Phase, current: Bytes, peak: Bytes) {
        if let Gauge::Counters(counters) = &mut self.gauge {
            if counters.total().is_none() {
                self.tally.open(phase, Micros::now(), current);
            }
            counters.read(&mut self.tally, phase, current, peak);
        }
    }

    /// `empty_cache` sends no event, so an NVML sample is only paired with `reserved` once this
    /// later reading confirms that it did not move.
    pub fn read_allocator(&mut self, position: Position, stats: AllocatorStats) -> AllocatorRow {
        self.see_reserved(stats.reserved);
        self.shortages.count_retries(stats.retries);
        AllocatorRow {
            step: position.step,
            validation_batch: position.validation_batch,
            device: self.device,
            time_us: Micros::now(),
            allocated_bytes: stats.allocated,
            reserved_bytes: stats.reserved,
            peak_reserved_bytes: stats.peak_reserved,
            inactive_split_bytes: stats.inactive_split,
            retries: stats.retries,
            ooms: stats.ooms,
            sample_time_us: self.paired_sample.take(),
        }
    }

    fn see_reserved(&mut self, reserved: Bytes) {
        if reserved != self.reserved {
            self.reserved = reserved;
            self.reserved_changes += 1;
            self.paired_sample = None;
        }
    }
}
