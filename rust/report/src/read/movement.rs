//! Folds one device's copies, waits and traffic by line.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use memprof_format::tables::{GpuSampleRow, TrafficRow, TransferRow};
use memprof_format::{Bytes, Device, Direction, Phase, Step};

use super::SiteIndex;
use super::activity::ActivityFold;
use crate::model::{
    Label, LineTraffic, ModuleTraffic, Moved, Movement, OperatorTraffic, Place, StackLine, Transfer,
};

/// Why the recorder did not measure something.
#[derive(Default)]
pub struct UnmeasuredReasons {
    pub transfers: Option<String>,
    pub traffic: Option<String>,
}

type TransferKey = (Place, Option<Arc<str>>, Phase, Option<Direction>);

#[derive(Default)]
struct TrafficSums {
    lines: BTreeMap<Place, Moved>,
    modules: BTreeMap<Arc<str>, Moved>,
    operators: BTreeMap<String, (i64, Moved)>,
}

#[derive(Default)]
pub struct MovementFold {
    /// Count, bytes and nanoseconds.
    transfers: BTreeMap<TransferKey, (i64, Bytes, i64)>,
    /// Each with the count of its site.
    own_callers: BTreeMap<Place, (i64, StackLine)>,
    /// The last sampled step, with its segment.
    traffic: Option<((i32, Step), TrafficSums)>,
    activity: BTreeMap<i32, ActivityFold>,
}

impl MovementFold {
    /// Takes a site's last row of a segment.
    pub fn add_transfer(&mut self, row: &TransferRow, sites: &SiteIndex) {
        let site = sites.site(row.site);
        let sum = self
            .transfers
            .entry((site.place.clone(), site.via.clone(), site.phase, row.direction))
            .or_default();
        *sum = (sum.0.saturating_add(row.count), sum.1 + row.bytes, sum.2.saturating_add(row.blocked_ns));
        if let Some(own) = sites.own_line(row.site).filter(|_| site.place.is_in_a_library())
            && self.own_callers.get(&site.place).is_none_or(|(count, _)| row.count > *count)
        {
            self.own_callers.insert(site.place.clone(), (row.count, own));
        }
    }

    pub fn add_traffic(&mut self, segment: i32, row: TrafficRow, sites: &SiteIndex) {
        let sampled = (segment, row.step);
        self.traffic.take_if(|(earlier, _)| *earlier != sampled);
        let (_, traffic) = self.traffic.get_or_insert_with(|| (sampled, TrafficSums::default()));
        let site = sites.site(row.site);
        let (calls, of_operator) = traffic.operators.entry(row.operator).or_default();
        *calls = calls.saturating_add(row.calls);
        let of_line = traffic.lines.entry(site.place.clone()).or_default();
        for moved in [of_operator, of_line, traffic.modules.entry(site.module.clone()).or_default()] {
            moved.read_bytes += row.read_bytes;
            moved.written_bytes += row.written_bytes;
            moved.backward_bytes += (row.read_bytes + row.written_bytes) * i64::from(row.backward);
        }
    }

    pub fn add_sample(&mut self, segment: i32, sample: &GpuSampleRow) {
        self.activity.entry(segment).or_default().add(sample);
    }

    /// `steps` says how many steps had a phase.
    pub fn finish(
        self,
        device: Device,
        reasons: &UnmeasuredReasons,
        steps: impl Fn(Phase) -> i64,
    ) -> Movement {
        let activity =
            self.activity.into_values().max_by_key(|series| series.samples).map(ActivityFold::finish);
        let own_callers = self.own_callers.into_iter().map(|(place, (_, own))| (place, own)).collect();
        let mut movement = Movement { activity, own_callers, ..Movement::default() };
        movement.transfers_reason = reasons.transfers.clone().filter(|_| device != Device::Cpu);
        if movement.transfers_reason.is_none() {
            let mut rows: Vec<_> =
                self.transfers.into_iter().map(|(key, sum)| transfer(key, sum, &steps)).collect();
            mark_uploads_of_the_data_phase(&mut rows);
            rows.sort_by(|a, b| b.bytes.cmp(&a.bytes).then(b.blocked_seconds.total_cmp(&a.blocked_seconds)));
            let (copies, waits) = rows.into_iter().partition(|row| row.direction.is_some());
            (movement.transfers, movement.waits) = (Some(copies), Some(waits));
        }
        let Some(((_, step), traffic)) = self.traffic else {
            let off = "it is only estimated while training with traffic=True, as profiler=\"memlab\" does";
            movement.traffic_reason = Some(reasons.traffic.clone().unwrap_or_else(|| off.to_owned()));
            return movement;
        };
        movement.traffic_step = Some(step);
        movement.traffic =
            Some(ranked(traffic.lines, |moved| *moved, |place, moved| LineTraffic { place, moved }));
        movement.traffic_by_module =
            Some(ranked(traffic.modules, |moved| *moved, |module, moved| ModuleTraffic { module, moved }));
        let operator = |operator, (calls, moved)| OperatorTraffic { operator, calls, moved };
        movement.traffic_by_operator = Some(ranked(traffic.operators, |(_, moved)| *moved, operator));
        movement
    }
}

/// A plain loop moves its batch to the GPU on a line of its own, in the `data` phase. So a line that
/// uploads in that phase and copies nothing back is taken for the batch's upload.
fn mark_uploads_of_the_data_phase(rows: &mut [Transfer]) {
    let places = |way| -> BTreeSet<_> {
        let found = rows.iter().filter(|row| row.phase == Phase::Data && row.direction == Some(way));
        found.map(|row| row.place.clone()).collect()
    };
    let uploading = &places(Direction::HostToDevice) - &places(Direction::DeviceToHost);
    for row in rows.iter_mut().filter(|row| row.phase == Phase::Data && row.place.file.is_some()) {
        row.batch_upload |=
            row.direction != Some(Direction::DeviceToDevice) && uploading.contains(&row.place);
    }
}

fn transfer(
    (place, via, phase, direction): TransferKey,
    (count, bytes, nanoseconds): (i64, Bytes, i64),
    steps: impl Fn(Phase) -> i64,
) -> Transfer {
    let by_lightning = place.is_work_of(via.as_deref(), &[Label::BatchToDevice]);
    // A user's own `transfer_batch_to_device` uploads the batch too. A copy back there does not.
    let uploads = phase == Phase::Transfer && direction.is_none_or(|way| way == Direction::HostToDevice);
    Transfer {
        place,
        via,
        phase,
        direction,
        batch_upload: by_lightning || uploads,
        count,
        bytes,
        blocked_seconds: nanoseconds as f64 / 1e9,
        steps: steps(phase),
    }
}

fn ranked<K, V, R>(sums: BTreeMap<K, V>, moved: impl Fn(&V) -> Moved, row: impl Fn(K, V) -> R) -> Vec<R> {
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(_, sum)| Reverse(moved(sum).total()));
    sums.into_iter().map(|(key, sum)| row(key, sum)).collect()
}
