//! What a rank says of itself from inside the job. It goes by its own files alone, since other ranks
//! may still be writing.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use memprof_format::{Rank, RankReader, rank_folder};

use crate::merge::assemble;
use crate::model::{Report, RunInfo, SourceText};
use crate::read::rank;
use crate::{diagnoses, render};

fn of_segment(run_folder: &Path, rank: Rank, segment: i32) -> Report {
    let reader = RankReader::open(&[run_folder.join(rank_folder(rank))]);
    let source = Mutex::<SourceText>::default();
    let segments = || reader.segments.iter().filter(|read| read.number == segment);
    let identity = segments().find_map(|segment| rank::stage(segment).1).unwrap_or_default();
    let (ranks, gpus, findings) = assemble(rank::load(rank, segments(), &source).into_iter().collect());
    let run = RunInfo {
        id: identity.run_id,
        world_size: identity.world_size,
        missing_ranks: Vec::new(),
        other_runs: Vec::new(),
    };
    let source = source.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut report =
        Report { schema: 1, run, ranks, imbalance: None, gpus, findings, warnings: Vec::new(), source };
    diagnoses::conclude(&mut report);
    // From here, the job's other ranks look like other processes.
    let alone = report.run.world_size <= 1;
    report.findings.retain(|finding| alone || !matches!(finding.kind, Some("other_processes" | "unknown")));
    report
}

/// A few lines on one stage of one rank, for the job to print. `detailed` adds annotated source.
pub fn summary(run_folder: &Path, rank: Rank, segment: i32, detailed: bool) -> String {
    render::summary(&of_segment(run_folder, rank, segment), run_folder, detailed)
}

/// A warning for a running job, if it has a leak that will exhaust its memory.
pub fn alarm(run_folder: &Path, rank: Rank, segment: i32) -> Option<String> {
    let finding =
        of_segment(run_folder, rank, segment).findings.into_iter().find(|finding| finding.urgent)?;
    Some(render::clean(&format!(
        "lightning-memprof: {} on rank {rank}. {} {}",
        finding.code, finding.message, finding.fix
    )))
}
