//! What the planner needs to know of each site: the modules whose calls it is inside, and whose work it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Phase, SiteId};
use rustc_hash::{FxHashMap, FxHashSet};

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
    /// The innermost frame is the forward of `torch.nn.Linear`.
    pub in_linear: bool,
    /// A model or one of its modules is being called.
    pub in_a_model: bool,
    /// `zero-grad-first` is releasing gradients.
    pub releases_early: bool,
    /// `chunk` is at work.
    pub chunked: bool,
}

impl SiteCode {
    /// The innermost module. It is empty outside all submodules.
    pub fn module(&self) -> &str {
        self.calls.last().map_or("", |module| module)
    }

    pub fn runs(&self, node: &str) -> bool {
        self.node.as_ref().is_some_and(|name| name.contains(node))
    }

    /// Whether its operator is a product of matrices, or has one inside.
    pub fn multiplies(&self) -> bool {
        self.in_linear || self.uses_a_weight() || self.makes.iter().any(|node| node.contains("mmBackward"))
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
    called: FxHashMap<Arc<str>, Vec<Arc<str>>>,
    /// In a script with several models, each path begins with its model's class.
    pub has_one_model: bool,
    files: FxHashSet<Box<str>>,
}

impl Code {
    pub fn new(index: &SiteIndex) -> Self {
        let (mut sites, mut callers) = (FxHashMap::<SiteId, SiteCode>::default(), BTreeMap::new());
        let (mut ids, mut has_one_model): (Vec<_>, _) = (index.ids().collect(), false);
        let mut all_files = FxHashSet::<Box<str>>::default();
        // A node's maker has the lower id.
        ids.sort_unstable();
        // A plain loop's forward phase opens at its first allocation, and so just after its first node is made.
        let mut in_forward = FxHashMap::default();
        for id in ids {
            let site = index.site(id);
            let files: Vec<_> = index.frames(site).filter_map(|frame| frame.place.file.as_deref()).collect();
            let mut calls: Vec<_> = index.frames(site).filter_map(|frame| frame.module.clone()).collect();
            for file in &files {
                if !all_files.contains(*file) {
                    all_files.insert((*file).into());
                }
            }
            let is_under = |end: &str| files.iter().any(|file| file.ends_with(end));
            let in_a_model = !calls.is_empty();
            has_one_model |= calls.iter().any(|call| call.is_empty());
            calls.retain(|call| !call.is_empty());
            calls.reverse();
            let recomputed = site.recomputed == Some(true);
            if site.phase == Phase::Forward && site.node.is_none() {
                in_forward.extend(site.stack.map(|stack| (stack, id)));
            }
            let maker = site.forward_site.filter(|_| !recomputed);
            let maker = maker.map(|maker| {
                index.site(maker).stack.and_then(|stack| in_forward.get(&stack)).copied().unwrap_or(maker)
            });
            let mut code = SiteCode {
                node: site.node.clone().filter(|_| !recomputed),
                maker,
                recomputed,
                checkpointed: recomputed
                    || is_under("torch/utils/checkpoint.py")
                    || is_under("lightning_memprof/_changes/checkpoint.py"),
                compiled: site.is_work_of(&[Label::Compiled]) || site.source_site.is_some(),
                in_optimizer: files.first().is_some_and(|file| file.contains("torch/optim/")),
                fills_cache: is_under("transformers/cache_utils.py"),
                in_linear: files.first().is_some_and(|file| file.ends_with("torch/nn/modules/linear.py")),
                in_a_model,
                releases_early: is_under("lightning_memprof/_changes/zero_grad.py"),
                chunked: is_under("lightning_memprof/_changes/pieces.py"),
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
        let mut called = FxHashMap::<_, Vec<_>>::default();
        for (module, caller) in &callers {
            called.entry(Arc::clone(caller)).or_default().push(Arc::clone(module));
        }
        Self { sites, unknown: SiteCode::default(), callers, called, has_one_model, files: all_files }
    }

    pub fn at(&self, site: SiteId) -> &SiteCode {
        self.sites.get(&site).unwrap_or(&self.unknown)
    }

    /// Whether any recorded stack has a frame in a file whose path ends so.
    pub fn ran(&self, end: &str) -> bool {
        self.files.iter().any(|file| file.ends_with(end))
    }

    /// The submodules that `module` calls itself.
    pub fn called_by(&self, module: &str) -> impl Iterator<Item = &Arc<str>> {
        self.called.get(module).into_iter().flatten()
    }
}
