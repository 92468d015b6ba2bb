//! Brings the growth that version 0.1.0 followed by site to the form of later recordings, by stack.
//!
//! The two differ in a loop's first turn. It can run in another phase, or before its modules have names,
//! and then had a site of its own, which never grew. What the leak's holder kept of that site is added to
//! the growth of the later turns' site.

use memprof_format::tables::{GrowthRow, GrowthState, HolderRow};
use memprof_format::{Bytes, SiteId, Step};

use crate::read::SegmentFacts;

pub fn join_first_turns(facts: &mut SegmentFacts) {
    for index in 0..facts.growth.len() {
        let row = facts.growth[index].clone();
        let is_old = facts.sites.site(row.site).growth_site.is_none();
        if !is_old || row.state != GrowthState::Growing || row.first_step > Step(1) {
            continue;
        }
        let first_turns = first_turns(facts, &row);
        if !first_turns.is_empty() {
            add_a_rise(&mut facts.growth[index]);
        }
        for (site, held) in first_turns {
            facts.sites.follow_under(site, row.site);
            let joined = &mut facts.growth[index];
            joined.grown_bytes += held.bytes;
            joined.grown_blocks = joined.grown_blocks.saturating_add(held.blocks);
        }
    }
}

/// The recent figures cover the later half of the rises, so every second rise adds one to them.
fn add_a_rise(row: &mut GrowthRow) {
    let half = row.rises / 2;
    row.first_step = Step(0);
    if half > 0 && row.recent_steps == half {
        row.rises = row.rises.saturating_add(1);
        row.recent_steps = row.rises / 2;
        row.recent_bytes += Bytes(row.recent_bytes.0 / half) * (row.recent_steps - half);
    }
}

fn first_turns(facts: &SegmentFacts, growth: &GrowthRow) -> Vec<(SiteId, HolderRow)> {
    let holders = || facts.holders.iter().filter(|row| row.device == growth.device);
    let of_growth = holders().filter(|row| row.site == Some(growth.site));
    let Some(keeper) = of_growth.max_by_key(|row| (row.blocks, row.walk)) else { return Vec::new() };
    let made = |site| facts.allocations.get(&(growth.device, site)).copied().unwrap_or(0);
    let lines = |site| facts.sites.stack(site);
    let is_first_turn = |site: SiteId| {
        // Layers in a row have the same lines too, but each of them allocates in every turn.
        site < growth.site
            && made(site) < made(growth.site) / 2
            && facts.sites.site(site).growth_site.is_none()
            && facts.growth.iter().all(|row| row.site != site)
            && !lines(site).is_empty()
            && lines(site) == lines(growth.site)
    };
    let kept = holders().filter(|row| (row.walk, &row.root) == (keeper.walk, &keeper.root));
    kept.filter_map(|row| Some((row.site.filter(|site| is_first_turn(*site))?, row.clone()))).collect()
}
