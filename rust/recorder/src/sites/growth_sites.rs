//! Decides which sites are followed together for growth: those with the same lines, in the same module.
//!
//! A site also has a phase and the frames of libraries, and those differ in a loop's first turn. A plain
//! loop is still in `setup` then, and Lightning fetches its first batch from another function. To the
//! user it is one stack, and a leak there includes that turn.

use std::sync::Arc;

use memprof_format::SiteId;
use memprof_tap::CodeId;
use rustc_hash::FxHashMap;

use super::modules::ModuleIdentity;

/// Numbers a line together with the lines that called it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallChain(usize);

/// What a stack is, without the frames of libraries.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Work {
    Lines(CallChain),
    Label(Arc<str>),
}

/// The innermost module whose call a stack is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scope {
    NoModule,
    /// A script's models are searched for, and may only be found after their first forward.
    Unnamed,
    Module(ModuleIdentity),
}

#[derive(Default)]
pub struct GrowthSites {
    chains: FxHashMap<(Option<CallChain>, CodeId, i32), CallChain>,
    /// Each chain's callers and innermost function.
    links: Vec<(Option<CallChain>, CodeId)>,
    first_sites: FxHashMap<(Work, Scope, bool), SiteId>,
}

impl GrowthSites {
    /// A function that calls itself counts once, or a leak there would be spread over every way down.
    pub fn chain(&mut self, caller: Option<CallChain>, function: CodeId, line: i32) -> CallChain {
        let recursion = caller.map(|caller| self.links[caller.0]).filter(|(_, inner)| *inner == function);
        let caller = recursion.map_or(caller, |(outer, _)| outer);
        *self.chains.entry((caller, function, line)).or_insert_with(|| {
            self.links.push((caller, function));
            CallChain(self.links.len() - 1)
        })
    }

    /// The site that the new site `id` is followed under. Validation is kept apart, because it has
    /// its own count of batches.
    pub fn assign(&mut self, id: SiteId, work: Work, scope: Scope, in_validation: bool) -> SiteId {
        // The same lines may have run in this module before it had a name.
        let unnamed = self.first_sites.get(&(work.clone(), Scope::Unnamed, in_validation));
        let first = unnamed.copied().filter(|_| scope != Scope::NoModule).unwrap_or(id);
        *self.first_sites.entry((work, scope, in_validation)).or_insert(first)
    }
}
