//! Adds a peak's blocks up by category, by line and by module.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::{BlockGroup, PeakRow};

use super::{SiteIndex, own_lines};
use crate::model::{LargeBlock, ModuleBytes, PeakContents};

const LARGEST_BLOCKS: usize = 20;

pub fn peak_contents(peak: &PeakRow, sites: &SiteIndex) -> PeakContents {
    let mut by_category = BTreeMap::new();
    for group in &peak.blocks {
        *by_category.entry(group.category).or_default() += group.bytes();
    }
    PeakContents {
        by_category: Some(by_category),
        by_line: Some(own_lines::by_line(&peak.blocks, sites)),
        by_own_line: Some(own_lines::by_own_line(&peak.blocks, sites)),
        by_module: Some(by_module(&peak.blocks, sites)),
        largest_blocks: Some(largest(&peak.blocks, sites)),
        untracked_bytes: Some(peak.untracked_bytes),
    }
}

/// An owned block belongs to its tensor's module, wherever it was allocated.
fn module<'a>(group: &'a BlockGroup, sites: &'a SiteIndex) -> &'a str {
    group.module.as_deref().unwrap_or(&sites.site(group.site).module)
}

/// Every ancestor of a module has a row too, so the rows form a tree.
fn by_module(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<ModuleBytes> {
    let mut sums = BTreeMap::<&str, (Bytes, Bytes)>::new();
    for group in blocks {
        let path = module(group, sites);
        sums.entry(path).or_default().0 += group.bytes();
        let ancestors = std::iter::successors(Some(path), |path| {
            (!path.is_empty()).then(|| path.rsplit_once('.').map_or("", |(parent, _)| parent))
        });
        for ancestor in ancestors {
            sums.entry(ancestor).or_default().1 += group.bytes();
        }
    }
    let row = |(module, (bytes, inclusive_bytes)): (&str, _)| ModuleBytes {
        module: module.to_owned(),
        bytes,
        inclusive_bytes,
    };
    let mut rows: Vec<_> = sums.into_iter().map(row).collect();
    rows.sort_by_key(|row| Reverse(row.bytes));
    rows
}

fn largest(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<LargeBlock> {
    // Blocks that differ only in the library frames under their line read as the same block.
    let mut alike = BTreeMap::<_, (&BlockGroup, i64)>::new();
    let has_a_true_size = |group: &&BlockGroup| {
        group.category != memprof_format::Category::Unexplained && group.averaged != Some(true)
    };
    for group in blocks.iter().filter(has_a_true_size) {
        let place = &sites.site(group.site).place;
        let key = (Reverse(group.block_bytes), group.category, &group.name, module(group, sites), place);
        let (_, count) = alike.entry(key).or_insert((group, 0));
        *count = count.saturating_add(group.count);
    }
    let rows = alike.into_values().take(LARGEST_BLOCKS).map(|(group, count)| LargeBlock {
        bytes: group.block_bytes,
        count,
        category: group.category,
        name: group.name.clone(),
        shape: group.shape.clone(),
        dtype: group.dtype.clone(),
        module: module(group, sites).to_owned(),
        place: sites.site(group.site).place.clone(),
    });
    rows.collect()
}
