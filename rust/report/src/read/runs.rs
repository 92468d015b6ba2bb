//! Finds the runs under a folder, chooses one of them, and lists them.

use std::path::Path;

use memprof_format::{RankReader, Run, StageKind, Status, find_runs};
use rayon::prelude::*;

use super::{ReportError, in_own_pool, stage};
use crate::model::RunListing;

/// The runs, newest first, and warnings. There is at least one run.
pub fn under(folder: &Path) -> Result<(Vec<Run>, Vec<String>), ReportError> {
    let (runs, warnings) = in_own_pool(|| find_runs(folder))??;
    if runs.is_empty() {
        return Err(warnings
            .into_iter()
            .next()
            .map_or_else(|| ReportError::NoRuns(folder.to_owned()), ReportError::Folder));
    }
    Ok((runs, warnings.iter().map(ToString::to_string).collect()))
}

/// The first run that trains, or else the first. A run inside another of them does not count.
pub fn preferred(runs: &[Run]) -> Option<&Run> {
    let trains = |run: &&Run| run.stages.contains(&StageKind::Fit) || run.stages == [StageKind::Script];
    let is_inside = |run: &Run| runs.iter().any(|outer| run.outer.as_ref() == Some(&outer.id));
    let outermost = || runs.iter().filter(|run| !is_inside(run));
    outermost().find(trains).or_else(|| outermost().next()).or(runs.first())
}

/// The run whose id is `wanted`, or else the only one that starts with it.
pub fn named<'a>(runs: &'a [Run], wanted: &str) -> Result<&'a Run, ReportError> {
    let wanted = wanted.trim().to_owned();
    let starting: Vec<_> = runs.iter().filter(|run| run.id.starts_with(&wanted)).collect();
    match (starting.iter().find(|run| run.id == wanted), &starting[..]) {
        (Some(run), _) | (None, [run]) => Ok(run),
        (None, []) => {
            Err(ReportError::UnknownRun { wanted, known: runs.iter().map(|run| run.id.clone()).collect() })
        }
        (None, _) => Err(ReportError::AmbiguousRun {
            wanted,
            matches: starting.iter().map(|run| run.id.clone()).collect(),
        }),
    }
}

/// The runs under `folder`, newest first, and warnings.
pub fn list(folder: &Path) -> Result<(Vec<RunListing>, Vec<String>), ReportError> {
    let (runs, mut warnings) = under(folder)?;
    let mut listings = Vec::new();
    in_own_pool(|| {
        for run in runs {
            let outcomes = run.ranks.par_iter().map(|(_, folders)| {
                let reader = RankReader::open(folders);
                let stages: Vec<_> =
                    reader.segments.iter().map(|segment| stage::StageRows::read(segment).report).collect();
                (stage::outcome(&stages), reader.into_warnings())
            });
            let (outcomes, problems): (Vec<_>, Vec<_>) = outcomes.unzip();
            warnings.extend(problems.iter().flatten().map(ToString::to_string));
            listings.push(RunListing {
                ranks_found: run.ranks.len(),
                status: outcomes.iter().map(|(status, _)| *status).max().unwrap_or(Status::Unfinished),
                steps: outcomes.iter().map(|(_, steps)| *steps).max().unwrap_or(0),
                id: run.id,
                path: run.path,
                started: run.started,
                stages: run.stages,
                world_size: run.world_size,
            });
        }
    })?;
    Ok((listings, warnings))
}
