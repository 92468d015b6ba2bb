//! Gives a pile what its holder has kept from the first turn of a loop.
//!
//! A plain loop is in `setup` until its first forward, and its modules may have no names yet. Lightning
//! may fetch its first batch in `setup`. So that turn can have sites of its own, with the lines of the later
//! turns' sites, and those never grow.

use memprof_format::tables::{GrowthRow, HolderRow};
use memprof_format::{SiteId, Step};

use super::GrowthGroup;
use crate::read::SiteIndex;

/// `made` says how many blocks a site has made.
pub fn add(
    pile: &mut GrowthGroup<'_>,
    growth: &[&GrowthRow],
    holders: &[&HolderRow],
    sites: &SiteIndex,
    made: impl Fn(SiteId) -> i64,
) {
    let Some(holder) = pile.holder.filter(|_| pile.growth.is_some() && !pile.is_cleared()) else { return };
    let own = || holders.iter().filter(|row| row.root == holder.root);
    let last_walk = own().map(|row| row.walk).max();
    let early: Vec<_> =
        growth.iter().filter(|row| row.first_step <= Step(1) && pile.sites.contains(&row.site)).collect();
    for row in own().filter(|row| Some(row.walk) == last_walk) {
        let Some(site) = row.site.filter(|site| growth.iter().all(|row| row.site != *site)) else { continue };
        // Layers in a row have one stack too, but each of them allocates in every turn.
        let follows =
            |later| site < later && made(site) < made(later) / 2 && sites.have_one_stack([site, later]);
        if early.iter().any(|row| follows(row.site)) {
            pile.sites.push(site);
            pile.bytes += row.bytes;
            (pile.blocks, pile.since) = (pile.blocks.saturating_add(row.blocks), Step(0));
        }
    }
}
