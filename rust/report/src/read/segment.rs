//! What one segment recorded for the diagnoses. A rank holds only one segment's facts at a time.

use std::collections::BTreeSet;

use memprof_format::tables::{
    CapacityRow, CollectedRow, EarlierModelsRow, FootprintRow, GpuSampleRow, GrowthRow, HolderRow,
    HostSampleRow, OutsideHolderRow, OutsideLineRow, PeakRow, SettingsRow, ShortageRow, UnusedGraphRow,
};
use memprof_format::{Bytes, Device, SegmentReader, SiteId};
use rustc_hash::FxHashMap;

use super::{PostMortem, SiteIndex, migrate};
use crate::model::StageReport;

/// The rows of all devices. Where a later row replaces an earlier one, only the last is here.
pub struct SegmentFacts {
    pub stage: StageReport,
    pub sites: SiteIndex,
    pub settings: SettingsRow,
    pub growth: Vec<GrowthRow>,
    pub collected: Vec<CollectedRow>,
    pub holders: Vec<HolderRow>,
    pub unused_graphs: Vec<UnusedGraphRow>,
    pub earlier_models: Vec<EarlierModelsRow>,
    pub outside_holders: Vec<OutsideHolderRow>,
    pub outside_lines: Vec<OutsideLineRow>,
    pub shortages: Vec<ShortageRow>,
    pub post_mortem: PostMortem,
    pub capacity: Vec<CapacityRow>,
    /// Empty for the Tuner's trials, unless the rank ran nothing else. So is `allocations`.
    pub peaks: Vec<PeakRow>,
    /// How many blocks each site has made.
    pub allocations: FxHashMap<(Device, SiteId), i64>,
    pub training_device: Option<Device>,
    /// The CPU, the training device, and every device that the rank has used so far.
    pub devices: BTreeSet<Device>,
}

/// Is shown a segment's samples as they are read, since there are too many to keep.
pub trait SampleObserver {
    fn host(&mut self, sample: &HostSampleRow);

    fn footprint(&mut self, reading: &FootprintRow);

    /// `outside_torch` is what the process held on `device` beyond torch's reserve, if that is known.
    fn gpu(&mut self, device: Device, sample: &GpuSampleRow, outside_torch: Option<Bytes>);
}

impl SegmentFacts {
    /// Leaves `peaks` and the fields after it to the caller, which knows the training device, and reads
    /// the others' tables for the rank's report anyway.
    pub(super) fn read(segment: &SegmentReader, stage: StageReport) -> Self {
        let shortages = segment.last_of_each();
        Self {
            post_mortem: PostMortem::read(segment, &stage, &shortages),
            stage,
            sites: SiteIndex::read(segment),
            growth: segment.last_of_each(),
            holders: segment.rows().into_iter().map(migrate::holder).collect(),
            unused_graphs: segment.last_of_each(),
            earlier_models: segment.rows(),
            outside_holders: segment.rows(),
            outside_lines: segment.rows(),
            settings: segment.last().unwrap_or_default(),
            collected: segment.last_of_each(),
            shortages,
            capacity: segment.last_of_each(),
            peaks: Vec::new(),
            allocations: FxHashMap::default(),
            training_device: None,
            devices: BTreeSet::new(),
        }
    }
}
