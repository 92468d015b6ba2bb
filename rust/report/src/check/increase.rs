//! Holds a run's peak against an earlier run's, and a test's own tensors against its limit.

use memprof_format::{Bytes, Status};

use super::Limit;
use super::verdict::{Grounds, Subject, Verdict, judged};
use crate::diff::{self, Side};
use crate::model::{Label, LineBytes, Report};
use crate::words;

fn heaviest(report: &Report) -> Option<Side<'_>> {
    let (rank, peak) = *report.by_weight().first()?;
    Some(Side { report, rank, device: rank.training()?, peak }).filter(|_| peak.bytes.is_some())
}

/// Compares each run's heaviest rank.
pub fn judge(report: &Report, baseline: &Report, limit: &Limit) -> Verdict<'static> {
    let is_whole = baseline.run.missing_ranks.is_empty()
        && baseline.ranks.iter().all(|rank| rank.status == Status::Finished);
    let Some(before) = heaviest(baseline).filter(|_| is_whole) else {
        return Subject::Increase.fails(format!(
            "The baseline, run {}, did not finish on every rank with an exact peak.",
            baseline.run.id
        ));
    };
    let Some(after) = heaviest(report) else {
        return Subject::Increase.fails("The run has no exact peak to hold against the baseline's.");
    };
    let (old, new) = (before.peak.at_least_bytes, after.peak.at_least_bytes);
    let passed = Some(new - old) <= limit.bytes(Some(old));
    let (size, way) = if new < old { (old - new, "below") } else { (new - old, "above") };
    let change = diff::diff(before, after);
    let settings = words::list(change.settings.iter().map(ToString::to_string));
    let text = format!(
        "The peak of {new} is {size} ({}) {way} the baseline's {old}, {} the increase of {limit} that is allowed.{}",
        words::percent(size, old),
        if passed { "within" } else { "over" },
        if passed || settings.is_empty() {
            String::new()
        } else {
            format!(" The runs differ in {settings}.")
        },
    );
    let grown =
        change.by_line.into_iter().flatten().filter(|row| !passed && row.change.change_bytes > Bytes::ZERO);
    let grown = grown.filter_map(|row| Some(LineBytes::new(row.b?.place, row.change.change_bytes)));
    Verdict { grounds: Grounds::Gap(grown.collect()), ..Subject::Increase.verdict(passed, text) }
}

/// Judges the device on which the most of the peak was allocated during the recording.
pub fn of_new_tensors(report: &Report, limit: Bytes) -> Verdict<'static> {
    let peaks: Vec<_> = report.ranks.iter().flat_map(judged).collect();
    if let Some((device, _)) =
        peaks.iter().find(|(_, peak)| peak.held.by_line.is_none() && peak.at_least_bytes > limit)
    {
        let reason = device.reason.as_deref().unwrap_or("its blocks were not recorded");
        return Subject::Peak.fails(format!("The peak on {} has no lines: {reason}.", device.device));
    }
    let new = peaks.iter().map(|(device, peak)| {
        let rows =
            peak.held.by_line.iter().flatten().filter(|row| !row.place.is_work_of(None, &Label::EARLIER));
        (rows.clone().map(|row| row.bytes).sum::<Bytes>(), device.device, rows.cloned().collect::<Vec<_>>())
    });
    let Some((bytes, device, rows)) =
        new.max_by_key(|(bytes, ..)| *bytes).filter(|(bytes, ..)| *bytes > limit)
    else {
        return Subject::Peak.passes(format!("The tensors stay within {limit}."));
    };
    let text = format!(
        "The test's tensors peak at {bytes} on {device}, {} over its limit of {limit}.",
        bytes - limit
    );
    Verdict { grounds: Grounds::Peak(rows), ..Subject::Peak.fails(text) }
}
