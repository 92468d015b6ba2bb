//! What one segment knows, arranged for the diagnoses. It is dropped once they have run.

mod first_turn;
mod growth_groups;
mod host;
pub mod imbalance;
mod kept_growth;
mod onset;
mod trend;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub use growth_groups::{GrowthGroup, Retention};
pub use host::HostTrends;
use memprof_format::tables::{
    BlockGroup, CapacityRow, CollectedRow, GpuSampleRow, GrowthRow, HolderKind, HolderRow, PeakRow,
    ScalingRow, SettingsRow, ShortageRow,
};
use memprof_format::{Bytes, Category, Device, Phase, SegmentReader, SiteId, Status};
use rustc_hash::{FxHashMap, FxHashSet};
pub use trend::{Rise, Trend};

use crate::model::{Finding, HeldLine, Place, StageReport};
use crate::read::SiteIndex;
use crate::words;

const MAX_HELD_LINES: usize = 8;

/// A segment's rows. The series are folded in by whoever reads them.
#[derive(Default)]
pub struct SegmentFacts {
    pub peaks: Vec<PeakRow>,
    /// How many blocks each site has made.
    pub allocations: FxHashMap<(Device, SiteId), i64>,
    pub host: HostTrends,
    /// For each GPU: its last sample's use and processes, and what the process held outside torch's allocator.
    pub gpus: BTreeMap<Device, (GpuSampleRow, Trend)>,
    settings: SettingsRow,
    growth: Vec<GrowthRow>,
    collected: Vec<CollectedRow>,
    holders: Vec<HolderRow>,
    /// Those of them that may hold what a site has gained.
    keepers: Vec<HolderRow>,
    shortages: Vec<ShortageRow>,
    capacity: Vec<CapacityRow>,
    scaling: Vec<ScalingRow>,
}

/// One device in one segment.
pub struct DeviceEvidence<'a> {
    pub stage: &'a StageReport,
    pub device: Device,
    pub trains_here: bool,
    pub sites: &'a SiteIndex,
    pub settings: &'a SettingsRow,
    pub peaks: Vec<&'a PeakRow>,
    /// Largest first.
    pub growth: Vec<GrowthGroup<'a>>,
    pub holders: Vec<&'a HolderRow>,
    pub shortages: Vec<&'a ShortageRow>,
    pub scaling: Vec<&'a ScalingRow>,
    /// The most that tensors could total, and whether a cap on the process sets that.
    pub limit: Option<(Bytes, bool)>,
    kept: FxHashSet<(SiteId, Bytes)>,
    pub host: &'a HostTrends,
    pub gpu: Option<&'a (GpuSampleRow, Trend)>,
}

impl SegmentFacts {
    pub fn read(segment: &SegmentReader) -> Self {
        let mut growth = segment.last_of_each(|row: &GrowthRow| (row.device, row.site));
        let holders = segment.rows();
        Self {
            settings: segment.last().unwrap_or_default(),
            keepers: kept_growth::leave_out(&mut growth, &holders),
            growth,
            collected: segment.last_of_each(|row: &CollectedRow| (row.device, row.site)),
            holders,
            shortages: segment.last_of_each(|row: &ShortageRow| (row.device, row.failed)),
            capacity: segment.last_of_each(|row: &CapacityRow| row.device),
            scaling: segment.rows(),
            ..Self::default()
        }
    }

    pub fn case<'a>(
        &'a self,
        stage: &'a StageReport,
        sites: &'a SiteIndex,
        device: Device,
        trains_here: bool,
    ) -> DeviceEvidence<'a> {
        fn of<T>(rows: &[T], wanted: impl Fn(&T) -> bool) -> Vec<&T> {
            rows.iter().filter(|row| wanted(row)).collect()
        }
        let holders = of(&self.holders, |row| row.device == device);
        let growth = of(&self.growth, |row| row.device == device);
        let collected = of(&self.collected, |row| row.device == device);
        let keepers = of(&self.keepers, |row| row.device == device);
        let mut piles = growth_groups::gather(&growth, &collected, &keepers, sites);
        let made = |site| self.allocations.get(&(device, site)).copied().unwrap_or(0);
        for pile in &mut piles {
            first_turn::add(pile, &growth, &holders, sites, made);
        }
        piles.sort_by_key(|pile| Reverse(pile.bytes));
        let limit = self.capacity.iter().find(|row| row.device == device).map(|row| {
            let cgroup =
                self.host.cgroup_room().filter(|room| device == Device::Cpu && *room < row.room_bytes);
            (row.allocated_bytes + cgroup.unwrap_or(row.room_bytes), row.capped || cgroup.is_some())
        });
        DeviceEvidence {
            stage,
            device,
            trains_here,
            sites,
            settings: &self.settings,
            peaks: of(&self.peaks, |row| row.device == device),
            growth: piles,
            holders,
            shortages: of(&self.shortages, |row| row.device == device),
            scaling: of(&self.scaling, |row| row.device == device),
            limit,
            // A killed job's totals can be older than its peaks.
            kept: if stage.status == Status::Unfinished { FxHashSet::default() } else { self.kept(device) },
            host: &self.host,
            gpu: self.gpus.get(&device),
        }
    }

    /// The sites and sizes of blocks that some peak had from an earlier step, where no step made them anew.
    fn kept(&self, device: Device) -> FxHashSet<(SiteId, Bytes)> {
        let groups = self.peaks.iter().filter(|peak| peak.device == device).flat_map(|peak| &peak.blocks);
        let made_once = |group: &&BlockGroup| {
            let made = self.allocations.get(&(device, group.site));
            group.category == Category::Retained && made.is_some_and(|made| *made <= group.count)
        };
        groups.filter(made_once).map(|group| (group.site, group.block_bytes)).collect()
    }
}

impl<'a> DeviceEvidence<'a> {
    pub fn is(&self, stage: &str) -> bool {
        self.stage.is(stage)
    }

    /// The earliest of the highest peaks that are `wanted`.
    pub fn highest(&self, wanted: impl Fn(&PeakRow) -> bool) -> Option<&'a PeakRow> {
        self.peaks
            .iter()
            .copied()
            .filter(|peak| wanted(peak))
            .max_by_key(|peak| (peak.bytes, Reverse(peak.event)))
    }

    /// The highest peak of the training steps themselves, after the first if there are more.
    pub fn training_peak(&self) -> Option<&'a PeakRow> {
        let trains = |peak: &PeakRow| (Phase::Forward..=Phase::Optimizer).contains(&peak.phase);
        self.highest(|peak| trains(peak) && !peak.first_step).or_else(|| self.highest(trains))
    }

    /// Whether these blocks were made once and outlived their step, though in it they look like its own.
    pub fn made_once(&self, group: &BlockGroup) -> bool {
        self.kept.contains(&(group.site, group.block_bytes))
            && matches!(group.category, Category::Activations | Category::Temporaries | Category::Retained)
    }

    /// The peak's blocks of those categories, without the ones that it [keeps](Self::keeps).
    pub fn passing<'b>(
        &self,
        peak: &'b PeakRow,
        categories: &[Category],
    ) -> impl Iterator<Item = &'b BlockGroup> {
        peak.blocks.iter().filter(move |group| categories.contains(&group.category) && !self.made_once(group))
    }

    /// The bytes among `blocks` that belong to a pile.
    pub fn piled(&self, blocks: &[BlockGroup]) -> Bytes {
        self.growth.iter().map(|pile| piled(pile, blocks)).sum()
    }

    pub fn place(&self, site: SiteId) -> &'a Place {
        &self.sites.site(site).place
    }

    /// "train.py:41", or a label.
    pub fn spell(&self, site: SiteId) -> String {
        words::place(self.place(site))
    }

    /// The line with the most bytes among `sizes`, as its largest site and its total.
    pub fn largest_line(&self, sizes: impl IntoIterator<Item = (SiteId, Bytes)>) -> Option<(SiteId, Bytes)> {
        let mut lines = BTreeMap::<&Place, ((Bytes, SiteId), Bytes)>::new();
        for (site, bytes) in sizes {
            let (largest, total) = lines.entry(self.place(site)).or_insert(((bytes, site), Bytes::ZERO));
            *largest = (bytes, site).max(*largest);
            *total += bytes;
        }
        lines.into_values().map(|((_, site), total)| (site, total)).max_by_key(|(_, total)| *total)
    }

    /// A finding on this device about blocks of `site`.
    pub fn finding(&self, site: Option<SiteId>) -> Finding {
        let stack = site.map(|site| self.sites.stack(site)).unwrap_or_default();
        Finding { device: Some(self.device), stack, ..Finding::default() }
    }

    /// The lines whose blocks the job's variables were seen to hold the most of.
    pub fn held_lines(&self) -> Vec<HeldLine> {
        let mut rows: Vec<_> = self.holders.iter().filter(|row| is_the_jobs_doing(row.kind)).collect();
        rows.sort_by_key(|row| Reverse(row.bytes));
        let origin = |row: &&&HolderRow| {
            let site = row.site?;
            Some(HeldLine {
                place: self.place(site).clone(),
                stack: self.sites.stack(site),
                holder: Some(row.path.clone()),
            })
        };
        rows.iter().filter_map(origin).take(MAX_HELD_LINES).collect()
    }
}

/// The bytes among `blocks` that belong to `pile`.
pub fn piled(pile: &GrowthGroup<'_>, blocks: &[BlockGroup]) -> Bytes {
    let sites: FxHashSet<_> = pile.sites.iter().collect();
    // A site can also make blocks that do not stay, so this is at most about what it has gained.
    let live: Bytes = blocks.iter().filter(|group| sites.contains(&group.site)).map(BlockGroup::bytes).sum();
    live.min(pile.bytes + words::bytes(pile.bytes_per_step))
}

/// Whether such a holder is something other than the model, its optimizers or its data.
pub fn is_the_jobs_doing(kind: HolderKind) -> bool {
    !matches!(kind, HolderKind::Model | HolderKind::Buffer | HolderKind::Dataset | HolderKind::Objects)
}
