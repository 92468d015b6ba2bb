//! Measures a request that torch's allocator could not meet at once: the free memory that was of no use to it,
//! and what was unusual about its batch.

use std::collections::BTreeMap;

use memprof_format::tables::{LargeInputRow, ShortageRow};
use memprof_format::{Bytes, Micros, Phase, SiteId, Step};

use super::{DeviceEvidence, OF_THE_STEP};
use crate::model::Ratio;

/// Free memory that is less than the request counts from this size. Below it, the device was simply full.
const NOTABLE: Bytes = Bytes(32 << 20);
/// A tensor of the batch is unusual from this many times its usual number of elements. Lengths that vary give
/// a new record now and then, which is only a little above the rest.
const UNUSUAL: f64 = 1.25;
/// A site's tensors have swollen from this much of the largest that it had at an earlier step's peak.
const SWOLLEN: Ratio = Ratio::new(3, 2);
/// The whole step has if those are this much of its tensors, and are from this many sites. One site alone may
/// have scratch that no peak has happened to show.
const MOST_OF_THE_STEP: Ratio = Ratio::new(1, 2);
const MIN_SWOLLEN_SITES: usize = 2;

/// The memory that was free but of no use, if it mattered: it exceeds the request, or with it a request that
/// failed would have fitted. By then torch has released every segment that was wholly free, so all that is
/// reserved, not allocated and in no private pool is in segments that other tensors are partly using.
pub fn stranded_bytes(evidence: &DeviceEvidence<'_>, shortage: &ShortageRow) -> Option<Bytes> {
    let private = private_pool_bytes(evidence, shortage.step, shortage.time_us);
    let needed = shortage.allocated_bytes + private + shortage.requested_bytes;
    let would_fit = shortage.failed && evidence.limit.is_some_and(|limit| needed <= limit.bytes);
    let free = shortage.reserved_bytes? - shortage.allocated_bytes - private;
    (free >= shortage.requested_bytes || (would_fit && free >= NOTABLE)).then_some(free)
}

/// What was free in private pools at `time` in `step`. They are measured after a shortage, by the step's end.
pub fn private_pool_bytes(evidence: &DeviceEvidence<'_>, step: Step, time: Micros) -> Bytes {
    let rows = || evidence.post_mortem.private_pools.iter().filter(|row| row.device == evidence.device);
    let next = rows().find(|row| row.step == step && row.time_us >= time);
    next.or_else(|| rows().rfind(|row| row.step <= step)).map_or(Bytes::ZERO, |row| row.free_bytes)
}

/// A tensor of the failed step's batch that is larger than in any batch before.
pub struct UnusualInput<'a> {
    pub row: &'a LargeInputRow,
    /// Its number of elements, relative to the usual.
    pub times: f64,
}

impl<'a> UnusualInput<'a> {
    /// The most unusual first. Tensors of the same shapes, as ids and their mask are, count once.
    pub fn of(evidence: &DeviceEvidence<'a>, failure: &ShortageRow) -> Vec<Self> {
        let elements = |shape: &[i64]| shape.iter().map(|size| *size as f64).product::<f64>();
        let rows = evidence.post_mortem.large_inputs.iter().filter(|row| {
            (row.step, row.validation_batch) == (failure.step, failure.validation_batch)
                && (Phase::Forward..=Phase::Predict).contains(&failure.phase)
                && failure.phase != Phase::Optimizer
        });
        let inputs = rows.map(|row| Self { row, times: elements(&row.shape) / elements(&row.usual_shape) });
        let mut inputs: Vec<_> =
            inputs.filter(|input| input.times.is_finite() && input.times >= UNUSUAL).collect();
        inputs.sort_by(|a, b| b.times.total_cmp(&a.times));
        inputs.dedup_by_key(|input| (&input.row.shape, &input.row.usual_shape));
        inputs
    }

    /// The dimensions in which it differs from the usual shape.
    pub fn dimensions(&self) -> Vec<usize> {
        let sizes = self.row.shape.iter().zip(&self.row.usual_shape).enumerate();
        sizes.filter_map(|(dimension, (size, usual))| (size != usual).then_some(dimension)).collect()
    }
}

/// The largest tensor of a step in which the usual code made larger tensors than usual. It points to an unusual
/// batch where that is not known, as in a plain loop.
pub struct SwollenTensor {
    pub site: SiteId,
    pub bytes: Bytes,
    /// The site's largest at the peaks of earlier steps.
    pub before: Bytes,
}

impl SwollenTensor {
    pub fn of(evidence: &DeviceEvidence<'_>, failure: &ShortageRow) -> Option<Self> {
        let mut largest = BTreeMap::<SiteId, Bytes>::new();
        for group in
            evidence.peaks.iter().filter(|peak| peak.step < failure.step).flat_map(|peak| &peak.blocks)
        {
            let size = largest.entry(evidence.sites.growth_site(group.site)).or_default();
            *size = group.block_bytes.max(*size);
        }
        let live = failure.blocks.iter().flatten().filter(|group| OF_THE_STEP.contains(&group.category));
        let live = live.map(|group| (group.site, group.block_bytes, group.bytes()));
        let all = live.chain([(failure.site, failure.requested_bytes, failure.requested_bytes)]);
        let (mut swollen, mut in_swollen, mut in_all) = (BTreeMap::new(), Bytes::ZERO, Bytes::ZERO);
        for (site, bytes, total) in all {
            in_all += total;
            let before = largest.get(&evidence.sites.growth_site(site));
            if let Some(&before) = before.filter(|before| bytes >= SWOLLEN.of(**before)) {
                in_swollen += total;
                let known = swollen.entry(site).or_insert(Self { site, bytes, before });
                known.bytes = bytes.max(known.bytes);
            }
        }
        let is_the_step = swollen.len() >= MIN_SWOLLEN_SITES && in_swollen >= MOST_OF_THE_STEP.of(in_all);
        swollen.into_values().max_by_key(|tensor| tensor.bytes).filter(|_| is_the_step)
    }
}
