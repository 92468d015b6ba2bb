//! `check`: holds a report against limits. What was not measured never passes.

mod findings;
mod host;
mod increase;
mod limit;
pub mod trigger;
mod verdict;

use std::cmp::Reverse;

pub use increase::of_new_tensors;
pub use limit::Limit;
use memprof_format::{Bytes, Device, Rank, Status};
pub use trigger::Trigger;
pub use verdict::{Grounds, Subject, Verdict};
use verdict::{judged, ranks_that};

use crate::model::{DROPPED_NOTE, RankReport, Report, StageReport};
use crate::words;

pub struct Limits<'a> {
    pub peak: Option<Limit>,
    pub host: Option<Limit>,
    pub imbalance: Option<Limit>,
    pub fail_on: Vec<Trigger>,
    /// An earlier run, and how far the peak may rise above its peak.
    pub baseline: Option<(&'a Report, Limit)>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "--max-peak {0} needs the size of {2} on rank {1}, and {why}. Give a size instead, such as 12GiB.",
    why = if *.2 == Device::Cpu { "only GPUs have one" } else { "NVML did not record it" }
)]
pub struct UnknownTotal(Limit, Rank, Device);

pub fn check<'a>(report: &'a Report, limits: &Limits<'_>) -> Result<Vec<Verdict<'a>>, UnknownTotal> {
    let mut verdicts = completeness(report);
    if let Some(limit) = &limits.peak {
        verdicts.extend(peak(report, limit)?);
    }
    verdicts
        .extend(limits.baseline.as_ref().map(|(baseline, limit)| increase::judge(report, baseline, limit)));
    verdicts.extend(limits.host.as_ref().map(|limit| host::judge(report, limit)));
    verdicts.extend(limits.imbalance.as_ref().map(|limit| imbalance(report, limit)));
    if !limits.fail_on.is_empty() {
        verdicts.extend(findings::judge(report, &limits.fail_on));
    }
    Ok(verdicts)
}

/// A script need have no steps, as when it is one forward pass. It must have allocated something.
fn has_done_nothing(rank: &RankReport) -> bool {
    let is_a_script = rank.stages.iter().all(StageReport::is_idle_script);
    let has_tensors = rank.peak().is_some_and(|peak| peak.at_least_bytes > Bytes::ZERO);
    rank.stages.iter().all(|stage| stage.steps == 0) && !(is_a_script && has_tensors)
}

fn completeness(report: &Report) -> Vec<Verdict<'static>> {
    let of_ranks =
        |are: fn(&RankReport) -> bool, what: &str| Some(format!("{} {what}.", ranks_that(report, are)?));
    let missing = &report.run.missing_ranks;
    let faults = [
        (!missing.is_empty())
            .then(|| format!("There is no recording of {}.", words::ranks(missing.iter().copied()))),
        of_ranks(|rank| rank.status == Status::Oom, "ran out of memory"),
        of_ranks(|rank| rank.status == Status::Failed, "failed"),
        of_ranks(|rank| rank.status == Status::Unfinished, "did not finish, so the peak may be yet to come"),
        of_ranks(|rank| rank.peak().is_none(), "measured no memory on the training device"),
        of_ranks(has_done_nothing, "finished no step"),
        of_ranks(
            |rank| judged(rank).any(|(_, peak)| peak.bytes.is_none()),
            "recorded no exact peak: torch's counters only bound it",
        ),
        of_ranks(
            |rank| rank.notes.iter().any(|note| note.ends_with(DROPPED_NOTE)),
            "lost rows to a slow disk",
        ),
        (!report.warnings.is_empty())
            .then(|| format!("Not all could be read: {}.", words::count(report.warnings.len(), "warning"))),
    ];
    let faults: Vec<_> = faults.into_iter().flatten().map(|text| Subject::Recording.fails(text)).collect();
    if faults.is_empty() {
        let ranks = words::count(report.ranks.len(), "rank");
        return vec![Subject::Recording.passes(format!("The recording is whole: {ranks} finished."))];
    }
    faults
}

/// Judges the device that is the furthest over its limit, or the nearest to it.
fn peak<'a>(report: &'a Report, limit: &Limit) -> Result<Option<Verdict<'a>>, UnknownTotal> {
    let mut all = Vec::new();
    for rank in &report.ranks {
        for (device, peak) in judged(rank) {
            let total = report.gpu_of(device).and_then(|gpu| gpu.total_bytes);
            let unknown = || UnknownTotal(limit.clone(), rank.rank, device.device);
            all.push((rank.rank, device.device, peak, total, limit.bytes(total).ok_or_else(unknown)?));
        }
    }
    all.sort_by_key(|(_, _, peak, _, most)| Reverse(peak.at_least_bytes - *most));
    let Some(&(rank, device, peak, total, most)) = all.first() else { return Ok(None) };
    let mut over: Vec<_> =
        all.iter().filter(|(_, _, peak, _, most)| peak.at_least_bytes > *most).map(|row| row.0).collect();
    over.sort_unstable();
    over.dedup();
    let bounded = all.iter().any(|(_, _, peak, ..)| peak.bytes.is_none());
    let relation = match (over.is_empty(), bounded) {
        (false, _) => format!("{} over", peak.at_least_bytes - most),
        (true, true) => "and an inexact peak may be over".to_owned(),
        (true, false) => "within".to_owned(),
    };
    let limit = match (limit, total) {
        (Limit::Percent(_), Some(total)) => format!("{limit} of its {total} ({most})"),
        _ => limit.to_string(),
    };
    let others = (over.len() > 1).then(|| format!(" Over it: {}.", words::ranks(over.iter().copied())));
    Ok(Some(Verdict {
        subject: Subject::Peak,
        passed: over.is_empty() && !bounded,
        text: format!(
            "Rank {rank} peaks at {} on {device}, {relation} the limit of {limit}.{}",
            words::bounded(peak.bytes, peak.at_least_bytes),
            others.unwrap_or_default(),
        ),
        grounds: peak.held.by_line.clone().filter(|_| !over.is_empty()).map_or(Grounds::None, Grounds::Peak),
    }))
}

fn imbalance<'a>(report: &'a Report, limit: &Limit) -> Verdict<'a> {
    if report.run.world_size == 1 {
        return Subject::Imbalance.passes("A run of one rank has no imbalance.");
    }
    let lightest = report.by_weight().last().map(|(_, peak)| peak.at_least_bytes);
    let Some((imbalance, lightest)) = report.imbalance.as_ref().zip(lightest) else {
        return Subject::Imbalance.fails("The imbalance is unknown: it needs an exact peak of each rank.");
    };
    let spread = imbalance.spread_bytes;
    let passed = Some(spread) <= limit.bytes(Some(lightest));
    Verdict {
        subject: Subject::Imbalance,
        passed,
        text: format!(
            "Rank {} peaks {spread} ({}) higher than rank {}, {} the limit of {limit}.",
            imbalance.max_rank,
            words::percent(spread, lightest),
            imbalance.min_rank,
            if passed { "within" } else { "over" },
        ),
        grounds: imbalance.by_line.clone().filter(|_| !passed).map_or(Grounds::None, Grounds::Gap),
    }
}
