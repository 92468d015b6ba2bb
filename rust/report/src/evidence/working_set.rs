//! Takes out of a site's growth what the site makes anew in every step.
//!
//! A loader makes the inputs and the labels on one line. If the labels are kept, that line's live blocks
//! are all of those and one batch of inputs, which may well be the larger part.

use std::collections::{BTreeMap, BTreeSet};

use memprof_format::Bytes;
use memprof_format::tables::{GrowthRow, HolderKind, HolderRow};

use crate::words;

/// A variable may hold this many of a site's blocks and be no series.
const FEW: i64 = 2;
/// A walk takes only the ends of a longer container, so its count stands still while it grows.
const ENDS: i64 = 1024;

/// Blocks and their bytes.
type Held = (i64, Bytes);

fn by_walk<'a>(rows: impl IntoIterator<Item = &'a &'a HolderRow>) -> Vec<Held> {
    let mut walks = BTreeMap::<i32, Held>::new();
    for row in rows {
        let (blocks, bytes) = walks.entry(row.walk).or_default();
        (*blocks, *bytes) = (blocks.saturating_add(row.blocks), *bytes + row.bytes);
    }
    walks.into_values().collect()
}

/// Whether one root's rows are, or may be, those of something that grows.
fn grows(rows: &[&HolderRow]) -> bool {
    let counts: Vec<_> = by_walk(rows).into_iter().map(|(blocks, _)| blocks).collect();
    match counts[..] {
        [_] => rows.iter().any(|row| row.blocks > FEW),
        _ => counts.windows(2).any(|pair| pair[1] > pair[0].max(FEW) || pair[1] >= ENDS),
    }
}

/// Corrects `growth`, and returns the holders without those of a growing site's working set.
pub fn leave_out(growth: &mut [GrowthRow], holders: &[HolderRow]) -> Vec<HolderRow> {
    let mut sites = BTreeMap::<_, Vec<_>>::new();
    for row in holders {
        sites.entry((row.device, row.site)).or_default().push(row);
    }
    let mut steady = BTreeSet::new();
    for row in growth {
        let site = (row.device, Some(row.site));
        let roots = sites.get(&site).map(|holders| correct(row, holders));
        steady.extend(roots.into_iter().flatten().map(|root| (site, root)));
    }
    holders.iter().filter(|row| !steady.contains(&((row.device, row.site), &*row.root))).cloned().collect()
}

/// Takes the site's holders, and returns the roots that hold only its working set.
fn correct<'a>(growth: &mut GrowthRow, holders: &[&'a HolderRow]) -> BTreeSet<&'a str> {
    let mut roots = BTreeMap::<&str, Vec<&HolderRow>>::new();
    for row in holders {
        roots.entry(&row.root).or_default().push(row);
    }
    let (growing, steady): (BTreeMap<_, _>, BTreeMap<_, _>) =
        roots.into_iter().partition(|(_, rows)| grows(rows));
    let most = |roots: &BTreeMap<_, Vec<_>>| by_walk(roots.values().flatten()).into_iter().max();
    let (own_blocks, own_bytes) = most(&growing).unwrap_or_default();
    let Some((steady_blocks, steady_bytes)) = most(&steady) else { return BTreeSet::new() };
    // One block that gets larger is in a steady variable, and so is what waits for the collector.
    if growth.grown_blocks.saturating_sub(steady_blocks) <= FEW
        || holders.iter().any(|row| row.kind == HolderKind::Cycle)
    {
        return BTreeSet::new();
    }
    // A kept graph includes the latest step's, which the walk puts down to that step's variable.
    let is_graph = growing.values().flatten().any(|row| row.kind == HolderKind::Graph);
    if !is_graph || steady_bytes * 2 > own_bytes {
        let varies = steady.values().any(|rows| by_walk(rows).windows(2).any(|pair| pair[0] != pair[1]));
        let blocks = growth.grown_blocks.saturating_sub(steady_blocks).max(own_blocks);
        let bytes = if own_blocks > 0 && (varies || blocks == own_blocks) {
            words::bytes(own_bytes.0 as f64 / own_blocks as f64 * blocks as f64)
        } else {
            (growth.grown_bytes - steady_bytes).max(own_bytes)
        };
        growth.grown_blocks = blocks.min(growth.grown_blocks);
        growth.grown_bytes = bytes.min(growth.grown_bytes);
        if varies && steady_bytes * 4 > own_bytes {
            // The measured pace is mostly that of the working set.
            let recent = (growth.rises / 2) as f64 / growth.rises.max(1) as f64;
            growth.recent_bytes = words::bytes(growth.grown_bytes.0 as f64 * recent);
        }
    }
    steady.into_keys().collect()
}
