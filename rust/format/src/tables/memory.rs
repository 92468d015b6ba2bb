//! What torch's allocators held, and when.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::table::Thinning;
use crate::{Bytes, Category, Device, Micros, Phase, SiteId, Step, Table};

/// One phase of one step on one device. A phase that opens several times in the step is one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseRow {
    pub step: Step,
    /// Counts the validation batches inside a fit, which share the training step before them.
    pub validation_batch: Option<i64>,
    pub device: Device,
    pub phase: Phase,
    /// When the phase first opened.
    pub time_us: Micros,
    pub peak_bytes: Bytes,
    /// How far above `peak_bytes` the true peak may be: 0 if exact, null if there is no bound.
    pub slack_bytes: Option<Bytes>,
    pub net_bytes: Bytes,
    /// Traffic was being estimated, which can add a few bytes to the CPU's peak.
    pub sampled: bool,
}

impl Table for PhaseRow {
    const NAME: &'static str = "phases";
    const DROPPABLE: bool = true;
    const DICTIONARIES: &'static [&'static str] = &["device", "phase"];

    fn read_columns(batch: Columns<'_>, mut visit: impl FnMut(&Self)) -> Option<()> {
        let (step, time) = (batch.numbers("step")?, batch.numbers("time_us")?);
        let (peak, net) = (batch.numbers("peak_bytes")?, batch.numbers("net_bytes")?);
        let (validation, slack) = (batch.nullable("validation_batch")?, batch.nullable("slack_bytes")?);
        let (device, phase, sampled) =
            (batch.names("device")?, batch.names("phase")?, batch.flags("sampled")?);
        for row in batch.rows() {
            visit(&Self {
                step: Step(step[row]),
                validation_batch: validation.get(row),
                device: device[row],
                phase: phase[row],
                time_us: Micros(time[row]),
                peak_bytes: Bytes(peak[row]),
                slack_bytes: slack.bytes(row),
                net_bytes: Bytes(net[row]),
                sampled: sampled.value(row),
            });
        }
        Some(())
    }
}

/// The statistics of torch's CUDA allocator at the end of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocatorRow {
    pub step: Step,
    pub validation_batch: Option<i64>,
    pub device: Device,
    pub time_us: Micros,
    pub allocated_bytes: Bytes,
    pub reserved_bytes: Bytes,
    pub peak_reserved_bytes: Bytes,
    pub inactive_split_bytes: Bytes,
    pub retries: i64,
    pub ooms: i64,
    /// The time of an NVML sample that was taken while the same bytes were reserved.
    pub sample_time_us: Option<Micros>,
}

impl Table for AllocatorRow {
    const NAME: &'static str = "allocator";
    const DROPPABLE: bool = true;
    const DICTIONARIES: &'static [&'static str] = &["device"];

    fn read_columns(batch: Columns<'_>, mut visit: impl FnMut(&Self)) -> Option<()> {
        let (step, time, device) =
            (batch.numbers("step")?, batch.numbers("time_us")?, batch.names("device")?);
        let (allocated, reserved) = (batch.numbers("allocated_bytes")?, batch.numbers("reserved_bytes")?);
        let (peak, split) = (batch.numbers("peak_reserved_bytes")?, batch.numbers("inactive_split_bytes")?);
        let (retries, ooms) = (batch.numbers("retries")?, batch.numbers("ooms")?);
        let (validation, sample) = (batch.nullable("validation_batch")?, batch.nullable("sample_time_us")?);
        let rows = batch.rows().map(|row| Self {
            step: Step(step[row]),
            validation_batch: validation.get(row),
            device: device[row],
            time_us: Micros(time[row]),
            allocated_bytes: Bytes(allocated[row]),
            reserved_bytes: Bytes(reserved[row]),
            peak_reserved_bytes: Bytes(peak[row]),
            inactive_split_bytes: Bytes(split[row]),
            retries: retries[row],
            ooms: ooms[row],
            sample_time_us: sample.get(row).map(Micros),
        });
        rows.for_each(|row| visit(&row));
        Some(())
    }
}

/// Everything that was live at a phase's worst peak. A later row replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeakRow {
    pub device: Device,
    pub phase: Phase,
    /// The first step has peaks of its own, since it benchmarks, compiles and makes lazy state.
    pub first_step: bool,
    pub step: Step,
    /// Orders peaks in time, so that the earliest of equal ones can be named.
    pub event: i64,
    pub bytes: Bytes,
    /// Tensors of the model and the batch that no allocator reports. They are not in `bytes`.
    pub untracked_bytes: Bytes,
    /// These sum to `bytes`.
    pub blocks: Vec<BlockGroup>,
}

impl Table for PeakRow {
    const NAME: &'static str = "peaks";
    const THINNING: Option<Thinning> = Some(Thinning::last_of(&["device", "phase", "first_step"]));
}

/// `count` live blocks of one size, made at one site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockGroup {
    pub site: SiteId,
    pub category: Category,
    pub block_bytes: Bytes,
    pub count: i64,
    /// The tensor that owns the block. The fields below describe it.
    pub name: Option<String>,
    pub module: Option<String>,
    pub shape: Option<Vec<i64>>,
    pub dtype: Option<String>,
    /// True where these are the smaller of very many blocks that differ, and `block_bytes` is their mean.
    pub averaged: Option<bool>,
    /// The autograd node that saved the tensor of `shape` and `dtype`, in a block that has no owner.
    pub saved_by: Option<String>,
}

impl BlockGroup {
    pub fn by_category(groups: &[Self]) -> BTreeMap<Category, Bytes> {
        let mut sums = BTreeMap::new();
        for group in groups {
            *sums.entry(group.category).or_default() += group.bytes();
        }
        sums
    }

    pub fn bytes(&self) -> Bytes {
        self.block_bytes * self.count
    }
}

/// What a site has done since the segment began. A later row replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteTotalRow {
    pub device: Device,
    pub site: SiteId,
    pub allocations: i64,
    pub allocated_bytes: Bytes,
    /// Released here, wherever they were allocated.
    pub freed_bytes: Bytes,
    /// The device's highest total that an allocation here reached.
    pub peak_bytes: Bytes,
    /// The most that the blocks of this site's line, over all its sites, held at once.
    pub line_held_peak_bytes: Bytes,
}

impl Table for SiteTotalRow {
    const NAME: &'static str = "site_totals";
    const THINNING: Option<Thinning> = Some(Thinning::last_of(&["device", "site"]));
}

/// What a site's blocks held at the end of a step, written when it changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteLiveRow {
    pub step: Step,
    pub validation_batch: Option<i64>,
    pub device: Device,
    pub site: SiteId,
    pub live_bytes: Bytes,
    pub live_blocks: i64,
}

impl Table for SiteLiveRow {
    const NAME: &'static str = "site_live";
    const DROPPABLE: bool = true;
    const THINNING: Option<Thinning> = Some(Thinning { key: &["device", "site"], keep: 128 });
}
