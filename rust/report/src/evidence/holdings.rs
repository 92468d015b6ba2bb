//! Brings what the walks over Python's objects found into the terms of the `growth` table.
//!
//! A walk reports blocks by their site, which tells phases and library frames apart. Growth is followed by stack,
//! under the id of one of the stack's sites. So the walks' rows of all those sites are added up.

use memprof_format::tables::HolderRow;
use memprof_format::{Bytes, SiteId};
use rustc_hash::FxHashMap;

use crate::read::SiteIndex;

/// What one walk found of one stack's blocks at one path.
#[derive(Clone, Copy)]
pub struct Holding<'a> {
    /// The first of the rows that were added up. They differ only in their sites and sizes.
    pub holder: &'a HolderRow,
    /// The id under which the stack's growth is followed. `None` if the tap did not see the blocks being
    /// made.
    pub site: Option<SiteId>,
    pub bytes: Bytes,
    pub blocks: i64,
}

/// Takes one device's rows, and keeps their order.
pub fn by_stack<'a>(holders: &[&'a HolderRow], sites: &SiteIndex) -> Vec<Holding<'a>> {
    let (mut holdings, mut positions) = (Vec::new(), FxHashMap::default());
    for &holder in holders {
        let site = holder.site.map(|site| sites.growth_site(site));
        let key = (holder.walk, site, holder.kind, &holder.root, &holder.path);
        let position = *positions.entry(key).or_insert_with(|| {
            holdings.push(Holding { holder, site, bytes: Bytes::ZERO, blocks: 0 });
            holdings.len() - 1
        });
        let holding = &mut holdings[position];
        holding.bytes += holder.bytes;
        holding.blocks = holding.blocks.saturating_add(holder.blocks);
    }
    holdings
}
