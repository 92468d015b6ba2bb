//! What a rank prints of itself from inside the job, going by one of its own segments.

use std::path::Path;

use memprof_format::Rank;

use crate::merge::merge_segment;
use crate::render;

/// A few lines on one stage of one rank, for the job to print. `detailed` adds annotated source.
pub fn summary(run_folder: &Path, rank: Rank, segment: i32, detailed: bool) -> String {
    render::summary(&merge_segment(run_folder, rank, segment), run_folder, detailed)
}

/// A warning for a running job, if it has a leak that will exhaust its memory.
pub fn alarm(run_folder: &Path, rank: Rank, segment: i32) -> Option<String> {
    let finding =
        merge_segment(run_folder, rank, segment).findings.into_iter().find(|finding| finding.urgent)?;
    Some(render::clean(&format!(
        "lightning-memprof: {} on rank {rank}. {} {}",
        finding.code, finding.message, finding.fix
    )))
}
