//! Adds a peak's blocks up by category, by line and by module.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::tables::{BlockGroup, PeakRow};
use memprof_format::{Bytes, module_path};

use super::origins::shown_place;
use super::{SiteIndex, own_lines};
use crate::model::{BlockOrigin, LargeBlock, ModuleBytes, PeakContents, ShownLine, Work};

const LARGEST_BLOCKS: usize = 20;

pub fn peak_contents(peak: &PeakRow, sites: &SiteIndex) -> PeakContents {
    let (by_line, backward) = (own_lines::by_line(&peak.blocks, sites), sites.backward(&peak.blocks));
    let mut indirect = ShownLine::of(&by_line);
    indirect.retain(|row| matches!(row.work, Some(Work::Recomputed | Work::Compiled)));
    PeakContents {
        by_category: Some(BlockGroup::by_category(&peak.blocks)),
        by_line: Some(by_line),
        backward_reason: backward.as_ref().err().copied(),
        backward: backward.ok(),
        indirect: Some(indirect),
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
        let ancestors =
            std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| module_path::parent(path)));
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
        let (site, origin) = (sites.site(group.site), sites.origin(group.site));
        let made = (&site.place, &origin.site.place, origin.module, origin.work, &site.node);
        let tensor = (&group.name, module(group, sites), made, &group.shape, &group.dtype, &group.saved_by);
        let key = (Reverse(group.block_bytes), group.category, tensor);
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
        node: sites.site(group.site).node.as_deref().map(str::to_owned),
        saved_by: group.saved_by.clone(),
        origin: origin(group, sites),
    });
    rows.collect()
}

fn origin(group: &BlockGroup, sites: &SiteIndex) -> BlockOrigin {
    let origin = sites.origin(group.site);
    let module = group.module.as_deref().unwrap_or(origin.module).to_owned();
    BlockOrigin { place: shown_place(origin.site, group.category), module, work: origin.work }
}
