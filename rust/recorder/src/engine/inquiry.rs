//! The engine's calls that gather evidence for the diagnoses: growth, holders, capacity and settings.

use std::cmp::Reverse;

use memprof_format::tables::{CapacityRow, HolderKind, HolderRow, SettingsRow};
use memprof_format::{Bytes, Category, Device, Phase, Step};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::sites::{Origin, Place, Site};
use crate::tapped::{Constants, Tapped, Time};

/// Steps are split by batch size until the optimizer has stepped this often, or up to this step.
const TRACED_UPDATES: u32 = 3;
const LAST_TRACED_STEP: Step = Step(128);
/// Memory that is suddenly kept from step to step gets a walk, from this size.
const JUMP: Bytes = Bytes(16 << 20);
/// Of a walk's rows, those of suspect sites are all kept, and this many of the others.
const MAX_OTHER_HOLDERS: usize = 256;

/// A way to a tensor from one of the job's variables.
pub struct Holder {
    pub kind: HolderKind,
    pub root: String,
    pub path: String,
}

/// A storage that a walk came to.
pub struct Found {
    pub address: usize,
    /// Its size if it is on the CPU, where the tap does not know the older storages.
    pub cpu_bytes: Option<Bytes>,
    /// The index of its holder.
    pub holder: usize,
}

pub struct LiveBlock {
    pub address: usize,
    pub size: Bytes,
    pub category: Category,
    pub place: Place,
}

#[derive(Default)]
pub struct Inquiry {
    pub time: Time,
    pub failures: u64,
    walks: i32,
    piling_sites: usize,
    /// What all devices held when the last walk was made.
    walked_total: Option<Bytes>,
    constants: Constants,
    /// The steps that have had an optimizer phase, and whether the open one has.
    updates: (u32, bool),
}

impl Inquiry {
    pub fn enter(&mut self, phase: Phase) {
        self.updates.1 |= phase == Phase::Optimizer;
    }
}

impl Engine {
    pub fn set_settings(&mut self, settings: SettingsRow, workspaces: Vec<Bytes>) {
        self.inquiry.constants = Constants { autocast: settings.mixed_precision, workspaces };
        self.outbox.settings.push(settings);
    }

    /// `allocated` is only needed for a device that has no tap.
    pub fn set_room(&mut self, device: Device, room_bytes: Bytes, capped: bool, allocated: Option<Bytes>) {
        let tapped = self.index_of(device).and_then(|index| self.meters[index].blocks());
        if let Some(allocated_bytes) = allocated.or(tapped.map(|tapped| tapped.total())) {
            self.outbox.capacity.push(CapacityRow { device, allocated_bytes, room_bytes, capped });
        }
    }

    /// Looks for growth after a batch of `batch` bytes, or with `None` after the loop. Returns
    /// whether it is time to look for holders.
    pub fn look(&mut self, batch: Option<Bytes>) -> bool {
        if let Some(batch) = batch {
            self.inquiry.time.end_batch(self.position.step, self.position.validation_batch.is_some(), batch);
        }
        let (time, mut wants_walk, mut piling) = (self.inquiry.time, false, 0);
        for (device, tapped) in self.tapped_devices() {
            wants_walk |= tapped.growth.look(device, &time, tapped.totals.take_changed());
            piling += tapped.collected.piling().count();
        }
        self.inquiry.time.looked();
        let total: Bytes = self.tapped().map(|tapped| tapped.total()).sum();
        let jumped =
            self.inquiry.walked_total.is_some_and(|walked| total - walked > JUMP.max(Bytes(walked.0 / 16)));
        wants_walk | jumped | (std::mem::replace(&mut self.inquiry.piling_sites, piling) < piling)
    }

    /// An epoch has ended, or a validation inside a fit.
    pub fn end_epoch(&mut self, validation: bool) {
        self.inquiry.time.end_epoch(validation);
    }

    /// How many requests have failed.
    pub fn failures(&self) -> u64 {
        self.inquiry.failures
    }

    /// What the sites that grow, or wait for the collector, have gained.
    pub fn suspect_bytes(&mut self) -> Bytes {
        self.suspects().into_values().sum()
    }

    /// Of `candidates`, the indices of the blocks whose site is a suspect with no holder among
    /// `held`; and what all such sites have gained.
    pub fn unheld(&mut self, held: &[usize], candidates: &[usize]) -> (Vec<usize>, Bytes) {
        let unheld = self.unheld_sites(held.iter().copied());
        let wanted = |(_, address): &(usize, &usize)| {
            self.find(**address).is_some_and(|(device, site, _)| unheld.contains_key(&(device, site)))
        };
        let indices = candidates.iter().enumerate().filter(wanted).map(|(index, _)| index).collect();
        (indices, unheld.into_values().sum())
    }

    /// Records a walk. `graph` is the holder of forward's blocks that the walk did not come to,
    /// for the versions of torch that do not show what a graph has saved.
    pub fn add_walk(&mut self, holders: &[Holder], found: &[Found], graph: Option<usize>) {
        let suspects = self.suspects();
        let mut sums = FxHashMap::<_, (Bytes, i64)>::default();
        for storage in found {
            let known = self.find(storage.address).map(|(device, site, size)| (device, Some(site), size));
            if let Some((device, site, size)) =
                known.or(storage.cpu_bytes.map(|size| (Device::Cpu, None, size)))
            {
                let sum = sums.entry((device, site, storage.holder)).or_default();
                *sum = (sum.0 + size, sum.1 + 1);
            }
        }
        if let Some(graph) = graph {
            let unheld = self.unheld_sites(found.iter().map(|storage| storage.address));
            for (device, tapped) in self.tapped_devices() {
                for (_, site) in
                    unheld.keys().filter(|(on, site)| *on == device && site.origin == Origin::Forward)
                {
                    sums.insert((device, Some(*site), graph), tapped.totals.live(*site));
                }
            }
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by_key(|((.., holder), (bytes, _))| (Reverse(*bytes), *holder));
        let mut others = 0;
        for ((device, site, holder), (bytes, blocks)) in sums {
            let holder = &holders[holder];
            let expected =
                matches!(holder.kind, HolderKind::Model | HolderKind::Buffer | HolderKind::Dataset);
            let suspect = site.is_some_and(|site| suspects.contains_key(&(device, site)));
            others += usize::from(!suspect && !expected);
            if suspect || holder.kind == HolderKind::Shared || (!expected && others <= MAX_OTHER_HOLDERS) {
                self.add_holder(device, site, holder, bytes, blocks);
            }
        }
        self.tapped().for_each(|tapped| tapped.growth.walked());
        self.inquiry.walks += 1;
        let total = self.tapped().map(|tapped| tapped.total()).sum();
        self.inquiry.walked_total = self.inquiry.walked_total.max(Some(total));
    }

    /// Adds a dataset's container of `count` Python objects to the walk that is about to be recorded.
    pub fn add_objects(&mut self, holder: &Holder, count: i64) {
        self.add_holder(Device::Cpu, None, holder, Bytes::ZERO, count);
    }

    /// `None` if the device has no tap.
    pub fn live_blocks(&mut self, device: Device) -> Option<Vec<LiveBlock>> {
        let places = self.sites.places();
        let (_, tapped) = self.tapped_devices().find(|(found, _)| *found == device)?;
        let block = |(address, size, site, category): (_, _, Site, _)| {
            Some(LiveBlock { address, size, category, place: places.get(&site.place)?.clone() })
        };
        tapped.live().map(block).collect()
    }

    /// Step 0 is left out, since it benchmarks and has no optimizer state yet.
    pub(super) fn trace_if_early(&mut self) {
        let (updates, updated) = &mut self.inquiry.updates;
        *updates = updates.saturating_add(std::mem::take(updated).into());
        let early = *updates < TRACED_UPDATES && (Step(1)..=LAST_TRACED_STEP).contains(&self.position.step);
        if early && self.position.validation_batch.is_none() {
            self.tapped().for_each(Tapped::trace_step);
        }
    }

    pub(super) fn split_traced_step(&mut self) {
        for meter in &mut self.meters {
            let device = meter.device;
            if let Some(tapped) = meter.blocks() {
                self.outbox.scaling.extend(tapped.split_step(
                    device,
                    self.position.step,
                    &self.inquiry.constants,
                ));
            }
        }
    }

    fn add_holder(&mut self, device: Device, site: Option<Site>, holder: &Holder, bytes: Bytes, blocks: i64) {
        self.outbox.holders.push(HolderRow {
            walk: self.inquiry.walks,
            batches: self.inquiry.time.batches(),
            device,
            site: site.map(|site| site.id),
            kind: holder.kind,
            root: holder.root.clone(),
            path: holder.path.clone(),
            bytes,
            blocks,
            root_kind: None,
            closure_variable: None,
        });
    }

    fn tapped_devices(&mut self) -> impl Iterator<Item = (Device, &mut Tapped)> {
        self.meters.iter_mut().filter_map(|meter| Some((meter.device, meter.blocks()?)))
    }

    fn find(&mut self, address: usize) -> Option<(Device, Site, Bytes)> {
        self.tapped_devices()
            .find_map(|(device, tapped)| tapped.block(address).map(|(site, size)| (device, site, size)))
    }

    fn suspects(&mut self) -> FxHashMap<(Device, Site), Bytes> {
        let (time, mut suspects) = (self.inquiry.time, FxHashMap::default());
        for (device, tapped) in self.tapped_devices() {
            let sites = tapped.collected.piling().chain(tapped.growth.growing(device, &time));
            suspects.extend(sites.map(|(site, bytes)| ((device, site), bytes)));
        }
        suspects
    }

    /// The latest step's own variables hold one block of a site, so that one does not count.
    fn unheld_sites(&mut self, held: impl Iterator<Item = usize>) -> FxHashMap<(Device, Site), Bytes> {
        let mut seen = FxHashMap::<_, (Bytes, i64)>::default();
        for (device, site, size) in held.filter_map(|address| self.find(address)) {
            let sum = seen.entry((device, site)).or_default();
            *sum = (sum.0 + size, sum.1 + 1);
        }
        let mut suspects = self.suspects();
        suspects.retain(|site, gained| {
            seen.get(site).is_none_or(|(bytes, blocks)| *blocks < 2 && bytes < gained)
        });
        suspects
    }
}
