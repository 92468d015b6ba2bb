//! Chooses a run, reads its ranks in parallel, and puts the report together.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use memprof_format::{Rank, RankReader, Run, Status, find_runs, rank_folder};
use rayon::prelude::*;

use crate::gpus::{self, Pids};
use crate::model::{Finding, Gpu, RankReport, Report, RunInfo, RunListing, SourceText, Stage};
use crate::progress::Progress;
use crate::rank::{self, Loaded};
use crate::{diagnoses, imbalance, render};

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The folder is absent, is a file, or may not be read.
    #[error("cannot search {0}. Give the Trainer's log folder, which holds memprof/<run id>/rank=<n>/.")]
    Folder(#[from] memprof_format::Error),

    /// The folder holds no rank of any run.
    #[error(
        "no recording under {0}. Looked at every depth for a folder named rank=<n> that holds \
         phases-*.parquet or journal-*.log. Record one with Trainer(callbacks=[MemProfCallback()]); it is \
         written to <log folder>/memprof/<run id>/."
    )]
    NoRuns(PathBuf),

    /// `--run` matches no run, or several.
    #[error("{wanted:?} is not exactly one of the runs there, nor the start of one: {}", .known.join(", "))]
    UnknownRun { wanted: String, known: Vec<String> },

    /// Every file of the run is bad.
    #[error("nothing of run {id} could be read:\n{}", .problems.join("\n"))]
    Unreadable { id: String, problems: Vec<String> },

    /// The system refused to start threads.
    #[error("could not start threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
}

/// rayon's global pool would deadlock in a forked child.
pub(crate) fn in_own_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R, Error> {
    Ok(rayon::ThreadPoolBuilder::new().build()?.install(work))
}

fn runs_under(folder: &Path) -> Result<(Vec<Run>, Vec<String>), Error> {
    let (runs, warnings) = find_runs(folder)?;
    if runs.is_empty() {
        return Err(warnings
            .into_iter()
            .next()
            .map_or_else(|| Error::NoRuns(folder.to_owned()), Error::Folder));
    }
    Ok((runs, warnings.iter().map(ToString::to_string).collect()))
}

/// Reports on the run whose id is or starts with `wanted`, or else on the newest, preferring a fit.
pub fn merge(folder: &Path, wanted: Option<&str>) -> Result<Report, Error> {
    Ok(merge_run(folder, wanted, &Progress::default())?.0)
}

/// As [`merge`], and says where the files of the report's ranks are.
pub(crate) fn merge_run(
    folder: &Path,
    wanted: Option<&str>,
    progress: &Progress,
) -> Result<(Report, Run), Error> {
    let (runs, mut warnings) = runs_under(folder)?;
    let mut run = choose(&runs, wanted)?.clone();
    progress.begin("Merging ranks", run.ranks.len());
    in_own_pool(|| {
        let source = Mutex::default();
        let loaded = run.ranks.par_iter().map(|(rank, folders)| {
            let reader = RankReader::open(folders);
            (rank::load(*rank, &reader.segments, &source), reader.into_warnings())
        });
        let loaded = loaded.inspect(|_| progress.advance());
        let (loaded, problems): (Vec<_>, Vec<_>) = loaded.unzip();
        warnings.extend(problems.iter().flatten().map(ToString::to_string));
        warnings.dedup();
        let (ranks, gpus, findings) = assemble(loaded.into_iter().flatten().collect());
        if ranks.is_empty() {
            return Err(Error::Unreadable { id: run.id.clone(), problems: warnings });
        }
        // A rank of which nothing could be read is as good as missing.
        run.ranks.retain(|rank, _| ranks.binary_search_by_key(rank, |report| report.rank).is_ok());
        let info = RunInfo {
            id: run.id.clone(),
            world_size: run.world_size,
            missing_ranks: run.missing_ranks(),
            other_runs: runs.iter().map(|other| other.id.clone()).filter(|id| *id != run.id).collect(),
        };
        let imbalance = imbalance::find(&run, &ranks);
        let source = source.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut report = Report { schema: 1, run: info, ranks, imbalance, gpus, findings, warnings, source };
        diagnoses::conclude(&mut report);
        Ok(report)
    })?
    .map(|report| (report, run))
}

fn choose<'a>(runs: &'a [Run], wanted: Option<&str>) -> Result<&'a Run, Error> {
    let Some(wanted) = wanted.map(str::trim) else {
        return Ok(runs
            .iter()
            .find(|run| run.stages.iter().any(|stage| stage == "fit") || run.stages == [Stage::SCRIPT])
            .unwrap_or(&runs[0]));
    };
    let starting: Vec<_> = runs.iter().filter(|run| run.id.starts_with(wanted)).collect();
    match (starting.iter().find(|run| run.id == wanted), &starting[..]) {
        (Some(run), _) | (None, [run]) => Ok(run),
        _ => Err(Error::UnknownRun {
            wanted: wanted.to_owned(),
            known: runs.iter().map(|run| run.id.clone()).collect(),
        }),
    }
}

/// Does what needs every rank's process ids.
fn assemble(mut loaded: Vec<Loaded>) -> (Vec<RankReport>, Vec<Gpu>, Vec<Finding>) {
    let findings = loaded.iter_mut().flat_map(|rank| std::mem::take(&mut rank.findings)).collect();
    let (mut ranks, (seen, readings)): (Vec<_>, (Vec<_>, Vec<_>)) =
        loaded.into_iter().map(|rank| (rank.report, (rank.gpus, rank.readings))).unzip();
    let pids = Pids::of(&ranks);
    let gpus = gpus::merge(&ranks, seen, &pids);
    let ledgers = ranks.iter().zip(&readings).flat_map(|(rank, readings)| {
        let is_rank = |pid| pids.rank(rank.host.as_deref(), pid).is_some();
        rank.devices.iter().map(move |device| Some(readings.get(&device.device)?.ledger(is_rank)))
    });
    let ledgers: Vec<_> = ledgers.collect();
    for (device, ledger) in ranks.iter_mut().flat_map(|rank| &mut rank.devices).zip(ledgers) {
        device.ledger = ledger;
    }
    (ranks, gpus, findings)
}

/// The runs under `folder`, newest first, and warnings.
pub fn list(folder: &Path) -> Result<(Vec<RunListing>, Vec<String>), Error> {
    let (runs, mut warnings) = runs_under(folder)?;
    let mut listings = Vec::new();
    in_own_pool(|| {
        for run in runs {
            let outcomes = run.ranks.par_iter().map(|(_, folders)| {
                let reader = RankReader::open(folders);
                let stages: Vec<_> = reader.segments.iter().map(|segment| rank::stage(segment).0).collect();
                (rank::outcome(&stages), reader.into_warnings())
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

/// The report of one stage of one rank. Other ranks may still be writing.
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
