//! Counts the blocks that were released by Python's collector, and not when their last user was done.

use memprof_format::tables::CollectedRow;
use memprof_format::{Bytes, Device};
use memprof_tap::Collection;
use rustc_hash::FxHashMap;

use crate::sites::GrowthSite;

/// The first steps leave garbage once, when they import or compile. A cycle leaves it in more steps than this.
const WARM_UP_STEPS: i64 = 2;

#[derive(Default)]
struct Garbage {
    bytes: Bytes,
    /// The latest collection, and what it released of earlier steps' blocks.
    pile: (Option<Collection>, Bytes),
    highest_pile: Bytes,
    /// The first and the last step that made a collected block.
    made_in: Option<(u32, u32)>,
    written: Option<CollectedRow>,
}

impl Garbage {
    fn steps(&self) -> i64 {
        self.made_in.map_or(0, |(first, last)| i64::from(last - first) + 1)
    }
}

#[derive(Default)]
pub struct Collected(FxHashMap<GrowthSite, Garbage>);

impl Collected {
    /// The collector has released a block. `made` and `now` number the step that made it and the open one.
    pub fn free(&mut self, site: GrowthSite, size: Bytes, (made, now): (u32, u32), collection: Collection) {
        let site = self.0.entry(site).or_default();
        site.bytes += size;
        let (first, last) = site.made_in.unwrap_or((made, made));
        site.made_in = Some((first.min(made), last.max(made)));
        if made < now {
            let so_far = if site.pile.0 == Some(collection) { site.pile.1 } else { Bytes::ZERO };
            site.pile = (Some(collection), so_far + size);
            site.highest_pile = site.highest_pile.max(site.pile.1);
        }
    }

    /// The sites whose blocks have waited for the collector in several steps, with the most that did.
    pub fn piling(&self) -> impl Iterator<Item = (GrowthSite, Bytes)> {
        let piling =
            self.0.iter().filter(|(_, of)| of.steps() > WARM_UP_STEPS && of.highest_pile > Bytes::ZERO);
        piling.map(|(site, of)| (*site, of.highest_pile))
    }

    /// Hands over the rows that changed. Without `all`, only those of sites whose `pile_bytes` rose.
    pub fn take_rows(
        &mut self,
        device: Device,
        released: impl Fn(GrowthSite) -> Bytes,
        all: bool,
        rows: &mut Vec<CollectedRow>,
    ) {
        for (&site, of) in self.0.iter_mut().filter(|(_, of)| of.highest_pile > Bytes::ZERO) {
            let row = CollectedRow {
                device,
                site: site.id,
                collected_bytes: of.bytes,
                released_bytes: released(site),
                pile_bytes: of.highest_pile,
                steps: of.steps(),
            };
            if of.written.as_ref().is_none_or(|old| old.pile_bytes < row.pile_bytes || (all && *old != row)) {
                of.written = Some(row.clone());
                rows.push(row);
            }
        }
    }
}
