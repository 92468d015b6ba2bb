//! What the planner needs to know of each site: the modules whose calls it is inside, and whose work it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::SiteId;
use rustc_hash::FxHashMap;

use crate::model::Label;
use crate::read::SiteIndex;

/// Parts of the names of the autograd nodes whose operators multiply by a weight, or look one up.
const WEIGHT_NODES: [&str; 7] = ["Mm", "Addmm", "Convolution", "Embedding", "Rnn", "Lstm", "Linear"];

#[derive(Default)]
#[allow(clippy::struct_excessive_bools, reason = "each is a separate fact about the site")]
pub struct SiteCode {
    /// Outermost first. For backward's own work, they are those of the site that made the node.
    pub calls: Vec<Arc<str>>,
    pub node: Option<Arc<str>>,
    pub maker: Option<SiteId>,
    /// The nodes that were made here and did something in backward.
    pub makes: Vec<Arc<str>>,
    pub recomputed: bool,
    pub checkpointed: bool,
    pub compiled: bool,
    /// The innermost frame is of one of torch's optimizers.
    pub in_optimizer: bool,
    /// transformers is filling a cache of keys and values.
    pub fills_cache: bool,
}

impl SiteCode {
    /// The innermost module. It is empty outside all submodules.
    pub fn module(&self) -> &str {
        self.calls.last().map_or("", |module| module)
    }

    pub fn runs(&self, node: &str) -> bool {
        self.node.as_ref().is_some_and(|name| name.contains(node))
    }

    /// Whether its operator, or in backward its node's, takes a weight.
    pub fn uses_a_weight(&self) -> bool {
        self.node.iter().chain(&self.makes).any(|node| WEIGHT_NODES.iter().any(|part| node.contains(part)))
    }
}

pub struct Code {
    sites: FxHashMap<SiteId, SiteCode>,
    unknown: SiteCode,
    /// Each submodule that was called, with the one that first called it. That is empty for the outermost.
    pub callers: BTreeMap<Arc<str>, Arc<str>>,
    /// In a script with several models, each path begins with its model's class.
    pub has_one_model: bool,
}

impl Code {
    pub fn new(index: &SiteIndex) -> Self {
        let (mut sites, mut callers) = (FxHashMap::<SiteId, SiteCode>::default(), BTreeMap::new());
        let (mut ids, mut has_one_model): (Vec<_>, _) = (index.ids().collect(), false);
        // A node's maker has the lower id.
        ids.sort_unstable();
        for id in ids {
            let site = index.site(id);
            let files: Vec<_> = index.frames(site).filter_map(|frame| frame.place.file.as_deref()).collect();
            let mut calls: Vec<_> = index.frames(site).filter_map(|frame| frame.module.clone()).collect();
            has_one_model |= calls.iter().any(|call| call.is_empty());
            calls.retain(|call| !call.is_empty());
            calls.reverse();
            let recomputed = site.recomputed == Some(true);
            let mut code = SiteCode {
                node: site.node.clone().filter(|_| !recomputed),
                maker: site.forward_site.filter(|_| !recomputed),
                recomputed,
                checkpointed: recomputed
                    || files.iter().any(|file| file.ends_with("torch/utils/checkpoint.py")),
                compiled: site.is_work_of(&[Label::Compiled]) || site.source_site.is_some(),
                in_optimizer: files.first().is_some_and(|file| file.contains("torch/optim/")),
                fills_cache: files.iter().any(|file| file.ends_with("transformers/cache_utils.py")),
                calls,
                makes: Vec::new(),
            };
            if let Some(maker) = code.maker.and_then(|maker| sites.get_mut(&maker)) {
                maker.makes.extend(code.node.clone());
                code.calls.clone_from(&maker.calls);
                code.compiled |= maker.compiled;
            } else if !recomputed {
                let outer = std::iter::once("".into()).chain(code.calls.iter().cloned());
                for (caller, call) in outer.zip(&code.calls).filter(|(caller, call)| caller != *call) {
                    callers.entry(call.clone()).or_insert(caller);
                }
            }
            sites.insert(id, code);
        }
        Self { sites, unknown: SiteCode::default(), callers, has_one_model }
    }

    pub fn at(&self, site: SiteId) -> &SiteCode {
        self.sites.get(&site).unwrap_or(&self.unknown)
    }

    /// The submodules that `module` calls itself.
    pub fn called_by<'a>(&'a self, module: &'a str) -> impl Iterator<Item = &'a Arc<str>> {
        self.callers.iter().filter(move |(_, caller)| &***caller == module).map(|(called, _)| called)
    }
}
