//! The rules that depend on sizes alone: rounding, the size of a new segment, and when a block is split.

use crate::settings::{DEFAULT_LARGE_SEGMENT, MIB, OWN_SEGMENT_FROM, ROUNDING_INTERVALS, Settings};

/// Every block is a multiple of this.
const MIN_BLOCK: u64 = 512;
/// The largest block of the small pool.
const MAX_SMALL_BLOCK: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
/// A segment that is cut to fit its request is a multiple of this.
const OWN_SEGMENT_STEP: u64 = 2 * MIB;
/// No size or address in the model is above this, so that sums of a few cannot overflow.
pub(crate) const MAX_BYTES: u64 = 1 << 60;

/// The settings, in bytes and with their defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Sizes {
    pub expandable: bool,
    /// A block of this size or more is oversize. `u64::MAX` if the setting is off.
    pub oversize: u64,
    max_oversize_waste: u64,
    large_segment: u64,
    divisions: [u64; ROUNDING_INTERVALS],
}

pub(crate) fn is_small(bytes: u64) -> bool {
    bytes <= MAX_SMALL_BLOCK
}

impl Sizes {
    pub fn new(settings: &Settings) -> Self {
        let bytes = |mib: u64| mib.saturating_mul(MIB).min(MAX_BYTES);
        let large_segment =
            settings.large_segment_size_mb.map_or(DEFAULT_LARGE_SEGMENT, bytes).max(OWN_SEGMENT_FROM);
        Self {
            expandable: settings.expandable_segments,
            oversize: settings.max_split_size_mb.map_or(u64::MAX, bytes),
            max_oversize_waste: settings.max_non_split_rounding_mb.map_or(large_segment, bytes),
            large_segment,
            divisions: settings.roundup_power2_divisions,
        }
    }

    /// The size of the block that a request of 1 to `MAX_BYTES` bytes asks for.
    pub fn round(&self, requested: u64) -> u64 {
        let power = requested.ilog2();
        let interval = power.saturating_sub(MIB.ilog2()) as usize;
        let divisions = self.divisions[interval.min(ROUNDING_INTERVALS - 1)];
        let is_divided = divisions > 1 && requested > divisions.saturating_mul(MIN_BLOCK);
        let step = if is_divided { 1 << (power - divisions.ilog2()) } else { MIN_BLOCK };
        (requested + step - 1) & !(step - 1)
    }

    /// The size of the segment that is made for a block of this size.
    pub fn segment(&self, bytes: u64) -> u64 {
        if bytes < OWN_SEGMENT_FROM {
            self.page(is_small(bytes))
        } else {
            bytes.next_multiple_of(OWN_SEGMENT_STEP)
        }
    }

    /// The unit in which an expandable segment is mapped.
    pub fn page(&self, small: bool) -> u64 {
        if small { SMALL_SEGMENT } else { self.large_segment }
    }

    /// Whether a cached block that is large enough may serve a request. Oversize blocks are kept for
    /// requests of nearly their size.
    pub fn may_serve(&self, cached: u64, bytes: u64) -> bool {
        if bytes < self.oversize { cached < self.oversize } else { cached - bytes < self.max_oversize_waste }
    }

    /// Whether the rest of a cached block stays in the cache. If not, it counts as allocated.
    pub fn splits(&self, cached: u64, bytes: u64) -> bool {
        let rest = cached - bytes;
        if is_small(bytes) || self.expandable {
            rest >= MIN_BLOCK
        } else {
            bytes < self.oversize && rest > MAX_SMALL_BLOCK
        }
    }
}
