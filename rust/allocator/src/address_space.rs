//! Stands in for the driver in choosing addresses for segments. They matter because older versions of
//! torch break ties between cached blocks by address.
//!
//! The driver gets its addresses from `mmap`, which takes the highest hole that is large enough.

use std::ops::Range;

use crate::sizes::MAX_BYTES;

/// Where the first segment ends: about where Linux starts to map on x86-64.
const FIRST_END: u64 = 0x7f00_0000_0000;

#[derive(Clone, Debug, Default)]
pub(crate) struct AddressSpace {
    /// Disjoint, the highest first.
    taken: Vec<Range<u64>>,
    /// The highest end that a segment has had, or 0 before the first.
    top: u64,
}

impl AddressSpace {
    /// Takes `bytes` at `preferred` if they are vacant there, and otherwise in the highest hole.
    pub fn take(&mut self, bytes: u64, preferred: Option<u64>) -> Option<u64> {
        let preferred = preferred.filter(|&address| self.vacant_from(address) >= bytes);
        let start = preferred.or_else(|| self.highest_hole(bytes))?;
        self.taken.insert(self.count_above(start), start..start + bytes);
        self.top = self.top.max(start + bytes);
        Some(start)
    }

    pub fn release(&mut self, start: u64) {
        self.taken.remove(self.count_above(start));
    }

    /// Shortens the segment that has the byte before `end`.
    pub fn end_at(&mut self, end: u64) {
        let index = self.count_above(end - 1);
        self.taken[index].end = end;
    }

    /// The bytes from `address` to the next segment. Address 0 is the null pointer, and never vacant.
    pub fn vacant_from(&self, address: u64) -> u64 {
        let (above, below) = self.taken.split_at(self.count_above(address));
        if address == 0 || below.first().is_some_and(|range| range.end > address) {
            return 0;
        }
        above.last().map_or(MAX_BYTES, |range| range.start).saturating_sub(address)
    }

    fn count_above(&self, address: u64) -> usize {
        self.taken.partition_point(|range| range.start > address)
    }

    fn highest_hole(&self, bytes: u64) -> Option<u64> {
        let top = if self.top == 0 { FIRST_END } else { self.top };
        let mut end = top;
        for range in &self.taken {
            if end - range.end >= bytes {
                break;
            }
            end = range.start;
        }
        // Segments whose addresses were given can be so low that only the space above them is left.
        if end > bytes { Some(end - bytes) } else { (MAX_BYTES - top >= bytes).then_some(top) }
    }
}
