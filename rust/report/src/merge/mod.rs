//! Reads a run's ranks in parallel, and puts the report together.

mod merged_run;
mod progress;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use memprof_format::{RankReader, Run};
use rayon::prelude::*;

use crate::evidence::imbalance;
use crate::model::{Finding, GpuReport, RankReport, Report, RunInfo};
use crate::read::gpus::{self, Pids};
use crate::read::rank::{self, Loaded};
use crate::read::runs;
use crate::{ReportError, diagnoses};
pub(crate) use merged_run::gone;
pub use merged_run::{ArrowTable, MergedRun};
pub use progress::Progress;

/// rayon's global pool would deadlock in a forked child.
pub(crate) fn in_own_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R, ReportError> {
    Ok(rayon::ThreadPoolBuilder::new().build()?.install(work))
}

/// Reports on the run whose id is or starts with `wanted`, or else on the newest, preferring a fit.
pub fn merge(folder: &Path, wanted: Option<&str>) -> Result<Report, ReportError> {
    Ok(merge_run(folder, wanted, &Progress::default())?.0)
}

/// As [`merge`], and says where the files of the report's ranks are.
pub(crate) fn merge_run(
    folder: &Path,
    wanted: Option<&str>,
    progress: &Progress,
) -> Result<(Report, Run), ReportError> {
    let (runs, mut warnings) = runs::under(folder)?;
    let mut run = match wanted {
        Some(wanted) => runs::named(&runs, wanted)?,
        None => runs::preferred(&runs).ok_or_else(|| ReportError::NoRuns(folder.to_owned()))?,
    }
    .clone();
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
            return Err(ReportError::Unreadable { id: run.id.clone(), problems: warnings });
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

/// Does what needs every rank's process ids.
pub(crate) fn assemble(mut loaded: Vec<Loaded>) -> (Vec<RankReport>, Vec<GpuReport>, Vec<Finding>) {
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
