//! Says which sites recorded autograd graphs for nothing.
//!
//! The recorder only knows that no backward has run them yet. That is also true of a training forward that the
//! job did not live to finish, so it is only believed of evaluation, and of a plain loop that ended well.

use memprof_format::{Phase, SiteId, Status};
use rustc_hash::FxHashMap;

use crate::read::SegmentFacts;

/// For each such site, the line that calls the model, and the phase.
pub struct UnusedGraphs(FxHashMap<SiteId, (SiteId, Phase)>);

impl UnusedGraphs {
    pub fn new(facts: &SegmentFacts) -> Self {
        // A plain loop's evaluation is in `forward` unless it was told apart.
        let in_any_phase = facts.stage.framework.is_a_plain_loop() && facts.stage.status == Status::Finished;
        let unused = facts.unused_graphs.iter().filter(|row| !row.used);
        let sites = unused.map(|row| (row.site, (row.call, facts.sites.site(row.site).phase)));
        let evaluates = |phase| matches!(phase, Phase::Validation | Phase::Test | Phase::Predict);
        Self(sites.filter(|(_, (_, phase))| in_any_phase || evaluates(*phase)).collect())
    }

    /// The line whose call of a model made this site's graph, if no backward uses that.
    pub fn call_of(&self, site: SiteId) -> Option<SiteId> {
        self.0.get(&site).map(|(call, _)| *call)
    }

    pub fn sites(&self) -> impl Iterator<Item = SiteId> {
        self.0.keys().copied()
    }

    pub fn any_in(&self, phase: Phase) -> bool {
        self.0.values().any(|(_, made_in)| *made_in == phase)
    }
}
