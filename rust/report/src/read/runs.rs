//! Finds the runs under a folder, and chooses one of them.

use std::path::Path;

use memprof_format::{Run, StageKind, find_runs};

use super::{ReportError, in_own_pool};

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

/// The run under `folder` that `wanted` names, or else the [preferred] one.
pub fn choose<'a>(runs: &'a [Run], wanted: Option<&str>, folder: &Path) -> Result<&'a Run, ReportError> {
    match wanted {
        Some(wanted) => named(runs, wanted),
        None => preferred(runs).ok_or_else(|| ReportError::NoRuns(folder.to_owned())),
    }
}

/// The run whose id is `wanted`, or else the newest of that name, or else the only one whose id starts with it.
fn named<'a>(runs: &'a [Run], wanted: &str) -> Result<&'a Run, ReportError> {
    let wanted = wanted.trim().to_owned();
    let starting: Vec<_> = runs.iter().filter(|run| run.id.starts_with(&wanted)).collect();
    let exact = runs
        .iter()
        .find(|run| run.id == wanted)
        .or_else(|| runs.iter().find(|run| run.name.as_ref() == Some(&wanted)));
    match (exact, &starting[..]) {
        (Some(run), _) | (None, &[run]) => Ok(run),
        (None, []) => {
            Err(ReportError::UnknownRun { wanted, known: runs.iter().map(|run| run.id.clone()).collect() })
        }
        (None, _) => Err(ReportError::AmbiguousRun {
            wanted,
            matches: starting.iter().map(|run| run.id.clone()).collect(),
        }),
    }
}
