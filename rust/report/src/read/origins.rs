//! Says which line of the model a site's blocks are shown under.
//!
//! A site is booked to the line that was running. For backward and for compiled code that says little, so they
//! are shown under the line that made the autograd node, or that the code was compiled from.

use std::collections::BTreeMap;

use memprof_format::tables::BlockGroup;
use memprof_format::{Bytes, Category, SiteId};

use super::SiteIndex;
use super::sites::CallSite;
use crate::model::{BackwardBytes, Label, Place, Work};
use crate::words;

const NOT_RECORDED: &str = "this recording does not have autograd's nodes";

#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// The site whose line and stack are shown.
    pub site: &'a CallSite,
    pub module: &'a str,
    /// `None` if the line simply ran.
    pub work: Option<Work>,
}

impl<'a> Origin<'a> {
    /// What the sites of one row in a table of lines have in common.
    pub fn line(&self) -> (&'a Place, Option<Work>) {
        (&self.site.place, self.work)
    }
}

impl CallSite {
    /// Whether this is autograd's own work: no line has run since backward was called.
    pub fn is_backwards_own(&self) -> bool {
        self.is_work_of(&[Label::Backward])
    }
}

impl SiteIndex {
    pub fn origin(&self, id: SiteId) -> Origin<'_> {
        let site = self.site(id);
        let (mut shown, mut module) = (site, "");
        // A node can be made while another runs: in a checkpoint's recomputation, or for a second derivative.
        let found = loop {
            shown = shown.source_site.map_or(shown, |source| self.site(source));
            if module.is_empty() && (shown.recomputed == Some(true) || !shown.is_backwards_own()) {
                module = &shown.module;
            }
            match shown.forward_site {
                _ if !shown.is_backwards_own() => break Some(shown),
                Some(forward) => shown = self.site(forward),
                None => break None,
            }
        };
        let work = if site.recomputed == Some(true) {
            Some(Work::Recomputed)
        } else if site.is_backwards_own() {
            found.map(|_| Work::Backward)
        } else {
            (site.place.file.is_some() && site.is_work_of(&[Label::Compiled])).then_some(Work::Compiled)
        };
        Origin { site: found.unwrap_or(site), module, work }
    }

    /// Backward's own blocks, by the forward line and the node. The error says why they cannot be split.
    pub(super) fn backward(&self, blocks: &[BlockGroup]) -> Result<Vec<BackwardBytes>, &'static str> {
        let mut sums = BTreeMap::<_, Bytes>::new();
        for group in blocks.iter().filter(|group| self.site(group.site).is_backwards_own()) {
            let (site, origin) = (self.site(group.site), self.origin(group.site));
            let recomputed = site.recomputed.ok_or(NOT_RECORDED)?;
            let accumulates =
                site.node.as_deref() == Some("AccumulateGrad") && group.category == Category::Gradients;
            let parameter =
                group.name.as_deref().filter(|_| accumulates).and_then(|name| name.strip_suffix(".grad"));
            let module = group.module.as_deref().filter(|_| accumulates).unwrap_or(origin.module);
            let line = (!origin.site.is_backwards_own()).then_some(&origin.site.place);
            *sums.entry((line, &site.node, module, parameter, recomputed)).or_default() += group.bytes();
        }
        let rows =
            sums.into_iter().map(|((line, node, module, parameter, recomputed), bytes)| BackwardBytes {
                file: line.and_then(|line| line.file.clone()),
                line: line.and_then(|line| line.line),
                node: node.clone(),
                module: module.to_owned(),
                parameter: parameter.map(str::to_owned),
                recomputed,
                bytes,
            });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.bytes));
        Ok(rows)
    }
}

/// The site's place, except that the model's tensors from before the stage are shown as what they are.
pub fn shown_place(site: &CallSite, category: Category) -> Place {
    let is_state = category <= Category::OptimizerState;
    if is_state && site.place.known_label() == Some(Label::BeforeRecording) {
        return Place::labelled(&words::category(category));
    }
    site.place.clone()
}
