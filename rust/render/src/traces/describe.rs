//! What the page and both exports say of a trace's block.

use memprof_format::Category;
use memprof_format::tables::TraceBlock;
use memprof_report::model::{Place, StackLine};
use memprof_report::read::{SiteIndex, Trace, shown_place};
use memprof_report::words;

pub struct BlockDescription {
    /// The line that made it, or whose backward did, or a label.
    pub place: Place,
    /// That line, and then each line that called it.
    pub stack: Vec<StackLine>,
    pub category: Category,
    /// Its tensor's module, or else the one that was being called.
    pub module: String,
    /// All else that is known of it, as names and values. Every output shows each of them.
    pub facts: Vec<(&'static str, String)>,
}

/// It depends only on the block's site, category and owner, so such blocks share one.
fn describe(trace: &Trace, block: &TraceBlock, sites: &SiteIndex) -> BlockDescription {
    let (site, origin, owner) = (sites.site(block.site), sites.origin(block.site), trace.owner(block));
    let place = shown_place(origin.site, block.category);
    let module = words::module(owner.and_then(|owner| owner.module.as_deref()).unwrap_or(origin.module));
    let tensor = owner.map(|owner| match &owner.shape {
        Some(shape) => {
            format!("{} {}[{}]", owner.name, owner.dtype.as_deref().unwrap_or(""), words::list(shape))
        }
        None => owner.name.clone(),
    });
    let facts = [
        ("tensor", tensor),
        ("module", (!module.is_empty()).then(|| module.clone())),
        ("node", site.node.as_deref().map(str::to_owned)),
        ("made by", origin.work.map(|work| words::work_for(Some(work), &place))),
    ];
    BlockDescription {
        place,
        stack: sites.stack(block.site),
        category: block.category,
        module,
        facts: facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
    }
}

/// The descriptions of all of a trace's blocks, each made once.
pub struct Descriptions {
    pub distinct: Vec<BlockDescription>,
    /// For each block, an index into `distinct`.
    pub indices: Vec<usize>,
}

impl Descriptions {
    pub fn new(trace: &Trace, sites: &SiteIndex) -> Self {
        let (mut distinct, mut known) = (Vec::new(), rustc_hash::FxHashMap::default());
        let indices = trace.row.blocks.iter().map(|block| {
            *known.entry((block.site, block.category, block.owner)).or_insert_with(|| {
                distinct.push(describe(trace, block, sites));
                distinct.len() - 1
            })
        });
        Self { indices: indices.collect(), distinct }
    }

    pub fn of(&self, block: usize) -> &BlockDescription {
        &self.distinct[self.indices[block]]
    }
}
