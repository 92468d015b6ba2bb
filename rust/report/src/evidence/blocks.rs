//! Sums of live blocks, by category and by line.

use std::collections::BTreeMap;

use memprof_format::tables::BlockGroup;
use memprof_format::{Bytes, Category, SiteId};

use crate::model::{Place, Work};
use crate::read::SiteIndex;

/// What the model needs whatever the batch is.
pub const MODEL_STATE: &[Category] = &[
    Category::Parameters,
    Category::Buffers,
    Category::Gradients,
    Category::OptimizerState,
    Category::Communication,
];
/// What a step makes and releases, and so grows with the batch.
pub const OF_THE_STEP: &[Category] = &[Category::Activations, Category::Temporaries, Category::Inputs];

/// The sizes of one line's sites. A line has a site for each module and each phase in which it runs.
pub struct LineSum {
    pub bytes: Bytes,
    /// The largest of the sizes, with its site.
    pub largest: (Bytes, SiteId),
}

pub fn bytes_in(blocks: &[BlockGroup], categories: &[Category]) -> Bytes {
    blocks.iter().filter(|group| categories.contains(&group.category)).map(BlockGroup::bytes).sum()
}

pub fn line_sums(
    sites: &SiteIndex,
    sizes: impl IntoIterator<Item = (SiteId, Bytes)>,
) -> BTreeMap<(&Place, Option<Work>), LineSum> {
    let mut lines = BTreeMap::new();
    for (site, bytes) in sizes {
        let empty = LineSum { bytes: Bytes::ZERO, largest: (bytes, site) };
        let line = lines.entry(sites.origin(site).line()).or_insert(empty);
        line.bytes += bytes;
        line.largest = line.largest.max((bytes, site));
    }
    lines
}
