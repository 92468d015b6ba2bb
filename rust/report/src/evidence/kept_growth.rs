//! Takes out of a site's growth what the site makes anew in every step, or made once.
//!
//! A loader makes the inputs and the labels on one line. If the labels are kept, that line's live blocks
//! are all of those and one batch of inputs, which may well be the larger part. Likewise cuBLAS's
//! workspace belongs to the first line that multiplies.

use std::collections::{BTreeMap, BTreeSet};

use memprof_format::Bytes;
use memprof_format::tables::{GrowthRow, HolderKind, HolderRow};

use crate::words;

/// A variable may hold this many of a site's blocks and be no series.
const FEW: i64 = 2;
/// A walk takes only the ends of a longer container, so its count stands still while it grows.
const ENDS: i64 = 1024;
/// The root under which the callback notes the step's batch.
const BATCH: &str = "batch";

/// Ordered by its blocks first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct BlockTally {
    blocks: i64,
    bytes: Bytes,
}

impl BlockTally {
    fn plus(self, other: Self) -> Self {
        Self { blocks: self.blocks.saturating_add(other.blocks), bytes: self.bytes + other.bytes }
    }
}

type Roots<'a> = BTreeMap<&'a str, Vec<&'a HolderRow>>;

fn by_walk<'a>(rows: impl IntoIterator<Item = &'a &'a HolderRow>) -> Vec<BlockTally> {
    let mut walks = BTreeMap::<i32, BlockTally>::new();
    for row in rows {
        let held = walks.entry(row.walk).or_default();
        *held = held.plus(BlockTally { blocks: row.blocks, bytes: row.bytes });
    }
    walks.into_values().collect()
}

fn most(roots: &Roots<'_>) -> BlockTally {
    by_walk(roots.values().flatten()).into_iter().max().unwrap_or_default()
}

/// Whether one root's rows are, or may be, those of something that grows.
fn grows(rows: &[&HolderRow]) -> bool {
    let counts: Vec<_> = by_walk(rows).into_iter().map(|held| held.blocks).collect();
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
        let roots = correct(row, sites.get(&site).map_or(&[], Vec::as_slice));
        steady.extend(roots.into_iter().map(|root| (site, root)));
    }
    holders.iter().filter(|row| !steady.contains(&((row.device, row.site), &*row.root))).cloned().collect()
}

/// Takes the site's holders, and returns the roots that hold only its working set.
fn correct<'a>(growth: &mut GrowthRow, holders: &[&'a HolderRow]) -> Vec<&'a str> {
    let mut roots = Roots::new();
    for row in holders {
        roots.entry(&row.root).or_default().push(row);
    }
    let (growing, mut steady): (Roots<'_>, Roots<'_>) = roots.into_iter().partition(|(_, rows)| grows(rows));
    let (own, passing) = (most(&growing), most(&steady));
    // One block that gets larger is in a steady variable, and so is what waits for the collector.
    if growth.grown_blocks.saturating_sub(passing.blocks) <= FEW
        || holders.iter().any(|row| row.kind == HolderKind::Cycle)
    {
        return Vec::new();
    }
    if growing.values().flatten().any(|row| row.kind == HolderKind::Graph) && passing.bytes * 2 <= own.bytes {
        // A kept graph includes the latest step's, which the walk puts down to that step's variable.
        resize(growth, own.plus(passing), BlockTally::default(), false);
    } else {
        let varies = steady.values().any(|rows| by_walk(rows).windows(2).any(|pair| pair[0] != pair[1]));
        resize(growth, own, passing, varies);
    }
    // No garbage is looked for where gradients are, so with no other holder nothing is known of that site.
    steady.retain(|root, rows| !growing.is_empty() || rows[0].kind != HolderKind::Model || *root == BATCH);
    steady.into_keys().collect()
}

/// `own` is the most that the holders were seen with, and `passing` the working set, whose size `varies` or not.
fn resize(growth: &mut GrowthRow, own: BlockTally, passing: BlockTally, varies: bool) {
    let recent_share = (growth.rises / 2).max(1) as f64 / growth.rises.max(1) as f64;
    let mut blocks = growth.grown_blocks.saturating_sub(passing.blocks).max(own.blocks);
    let mut bytes = (growth.grown_bytes - passing.bytes).max(own.bytes);
    if own.blocks > 0 {
        let size_of = |blocks: i64| words::bytes(own.bytes.0 as f64 / own.blocks as f64 * blocks as f64);
        // No walk comes to a library's workspace, which shows by being unlike the holder's blocks.
        let unlike =
            bytes - own.bytes > size_of(blocks - own.blocks) * 2 && growth.recent_bytes <= size_of(blocks);
        if unlike && blocks - own.blocks <= FEW {
            blocks = own.blocks;
        }
        if unlike || varies || blocks == own.blocks {
            bytes = size_of(blocks);
        }
    } else if !varies && bytes > growth.recent_bytes * 8 {
        bytes = words::bytes(growth.recent_bytes.0 as f64 / recent_share);
    }
    (growth.grown_blocks, growth.grown_bytes) =
        (blocks.min(growth.grown_blocks), bytes.min(growth.grown_bytes));
    if varies && passing.bytes * 4 > own.bytes {
        // The measured pace is mostly that of the working set.
        growth.recent_bytes = words::bytes(growth.grown_bytes.0 as f64 * recent_share);
    }
}
