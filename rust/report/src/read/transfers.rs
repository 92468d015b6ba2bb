//! Folds one device's copies and waits by line, with the steps in which they happened and whose code made them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use memprof_format::tables::TransferRow;
use memprof_format::{Direction, Phase, StageKind};

use super::SiteIndex;
use super::sites::{CallSite, SourceFrame};
use crate::model::{Doer, Label, Place, StackLine, StageReport, Transfer, TransferContext};

/// Work under these labels is what the line has asked for. Any other label under a line is machinery.
const ASKED_FOR: [Label; 4] = [Label::Logging, Label::ProgressBar, Label::BatchToDevice, Label::Compiled];

type Key = (Place, Option<Arc<str>>, Phase, Option<Direction>);

/// A row, with the count of the site that its context is from.
struct Sum(Transfer, i64);

#[derive(Default)]
pub struct TransferFold {
    rows: BTreeMap<Key, Sum>,
    /// Each with the count of its site.
    own_callers: BTreeMap<Place, (i64, StackLine)>,
    /// The number of the latest segment that had the phase, and how often it had it.
    phase_counts: BTreeMap<Phase, (i32, i64)>,
}

impl TransferFold {
    pub fn count_phase(&mut self, segment: i32, phase: Phase, count: i64) {
        self.phase_counts.insert(phase, (segment, count));
    }

    /// Takes each site's last row of a segment, whose phases have been counted.
    pub fn add_segment(&mut self, rows: &[TransferRow], stage: &StageReport, sites: &SiteIndex) {
        let mut of_segment = BTreeMap::<Key, Sum>::new();
        for row in rows {
            let site = sites.site(row.site);
            let key = (site.place.clone(), site.via.clone(), site.phase, row.direction);
            // The sites of a line share its steps.
            add(&mut of_segment, key, Sum(self.transfer(row, stage, sites), row.count), i64::max);
            if let Some(own) = sites.own_line(site).filter(|_| site.place.is_in_a_library())
                && self.own_callers.get(&site.place).is_none_or(|(count, _)| row.count > *count)
            {
                self.own_callers.insert(site.place.clone(), (row.count, own));
            }
        }
        for (key, sum) in of_segment {
            add(&mut self.rows, key, sum, i64::saturating_add);
        }
    }

    /// The rows, most bytes first, and for each line of a library the user's own that led to it most often.
    pub fn finish(self) -> (Vec<Transfer>, BTreeMap<Place, StackLine>) {
        let mut rows: Vec<_> = self.rows.into_values().map(|Sum(row, _)| row).collect();
        mark_uploads_of_the_data_phase(&mut rows);
        rows.sort_by(|a, b| b.bytes.cmp(&a.bytes).then(b.blocked_seconds.total_cmp(&a.blocked_seconds)));
        (rows, self.own_callers.into_iter().map(|(place, (_, own))| (place, own)).collect())
    }

    fn transfer(&self, row: &TransferRow, stage: &StageReport, sites: &SiteIndex) -> Transfer {
        let (site, direction) = (sites.site(row.site), row.direction);
        let counted = self.phase_counts.get(&site.phase).filter(|(segment, _)| *segment == stage.segment);
        let counted = counted.map_or(0, |(_, count)| *count);
        let in_validation = site.phase == Phase::Validation && stage.is(StageKind::Fit);
        // A step that fails is not among the finished ones. One with a validation has its other phases twice.
        let active = row.line_steps.unwrap_or_default();
        let all_steps = if in_validation { stage.validation_batches.unwrap_or(counted) } else { stage.steps };
        let all_steps = all_steps.max(active).max(1);
        // A user's own `transfer_batch_to_device` uploads the batch too. A copy back there does not.
        let uploads =
            site.phase == Phase::Transfer && direction.is_none_or(|way| way == Direction::HostToDevice);
        Transfer {
            place: site.place.clone(),
            via: site.via.clone(),
            phase: site.phase,
            direction,
            batch_upload: site.is_work_of(&[Label::BatchToDevice]) || uploads,
            count: row.count,
            bytes: row.bytes,
            blocked_seconds: row.blocked_ns as f64 / 1e9,
            steps: counted.max(active).min(all_steps),
            active_steps: row.line_steps,
            least: row.line_least_count.zip(row.line_least_bytes),
            all_steps,
            context: TransferContext {
                framework: stage.framework,
                trains: stage.trains() && !(Phase::Validation..=Phase::Predict).contains(&site.phase),
                in_validation,
                in_a_module: sites.frames(site).any(|frame| frame.module.is_some()),
                doer: doer(site, sites),
            },
        }
    }
}

/// `steps` combines two counts of steps.
fn add(sums: &mut BTreeMap<Key, Sum>, key: Key, new: Sum, steps: fn(i64, i64) -> i64) {
    let Some(Sum(sum, most_frequent)) = sums.get_mut(&key) else {
        sums.insert(key, new);
        return;
    };
    let Sum(row, count) = new;
    (sum.count, sum.bytes) = (sum.count.saturating_add(row.count), sum.bytes + row.bytes);
    sum.blocked_seconds += row.blocked_seconds;
    (sum.steps, sum.all_steps) = (steps(sum.steps, row.steps), steps(sum.all_steps, row.all_steps));
    sum.active_steps = sum.active_steps.zip(row.active_steps).map(|(a, b)| steps(a, b));
    sum.least = sum.least.into_iter().chain(row.least).reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)));
    if count > *most_frequent {
        (sum.context, *most_frequent) = (row.context, count);
    }
}

fn doer(site: &CallSite, sites: &SiteIndex) -> Doer {
    let is_in =
        |frame: &SourceFrame, path: &str| frame.place.file.as_ref().is_some_and(|file| file.contains(path));
    let under_the_line = || sites.frames(site).take_while(|frame| frame.place != site.place);
    if (site.via.is_some() && !site.is_work_of(&ASKED_FOR))
        || under_the_line().any(|frame| is_in(frame, "/torch/optim/"))
    {
        return Doer::Machinery;
    }
    if sites
        .frames(site)
        .any(|frame| is_in(frame, "/torchmetrics/") && frame.function.ends_with("_tensor_validation"))
    {
        return Doer::MetricCheck;
    }
    // A comprehension's frame has no name that a reader could look up.
    let Some(innermost) = under_the_line().find(|frame| !frame.function.starts_with('<')) else {
        return Doer::Line;
    };
    let is_in_a_layer = is_in(innermost, "/torch/nn/") && !is_in(innermost, "/torch/nn/modules/module.py");
    if is_in(innermost, "/torch/distributions/distribution.py") {
        Doer::DistributionCheck
    } else if &*innermost.function == "synchronize" {
        Doer::Synchronize
    } else if is_in_a_layer || is_in(innermost, "/torch/distribut") {
        Doer::Torch(innermost.function.clone())
    } else {
        Doer::Line
    }
}

/// A plain loop moves its batch to the GPU on a line of its own, in the `data` phase. So a line that uploads in that
/// phase and copies nothing back is taken for the batch's upload. Under accumulation, a step's later batches come
/// while the phase of the batch before is still open, so in a plain loop that holds for the line's other phases too.
fn mark_uploads_of_the_data_phase(rows: &mut [Transfer]) {
    let places = |way| -> BTreeSet<_> {
        let found = rows.iter().filter(|row| row.phase == Phase::Data && row.direction == Some(way));
        found.map(|row| row.place.clone()).collect()
    };
    let uploading = &places(Direction::HostToDevice) - &places(Direction::DeviceToHost);
    for row in rows.iter_mut().filter(|row| row.place.file.is_some() && uploading.contains(&row.place)) {
        let gets_a_batch = row.phase == Phase::Data || row.context.framework.is_a_plain_loop();
        row.batch_upload |= gets_a_batch && row.direction.is_none_or(|way| way == Direction::HostToDevice);
    }
}
