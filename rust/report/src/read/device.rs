//! Folds one device's rows, from all of a rank's segments, into its report.

use std::collections::{BTreeMap, BTreeSet};

use memprof_format::tables::{AllocatorRow, DeviceRow, PeakRow};
use memprof_format::{Bytes, Device, Framework, Micros, Phase, PhaseTotal, Source, StageKind, Step};

use super::SiteIndex;
use super::lines::LineFold;
use super::movement::{MovementFold, UnmeasuredReasons};
use super::peak_contents::peak_contents;
use crate::model::{
    AllocatorSummary, DeviceReport, PeakContents, PeakReport, PhaseSummary, StagePhases, StageReport,
};

/// The bounds of the highest of many peaks. They are equal unless torch's counters were the only source.
#[derive(Clone, Copy)]
struct PeakBounds {
    least: Bytes,
    most: Option<Bytes>,
    /// When `least` was first reached.
    segment: i32,
    time: Micros,
    step: Step,
    phase: Phase,
}

impl PeakBounds {
    fn raise(&mut self, other: Self) {
        let most = self.most.zip(other.most).map(|(a, b)| a.max(b));
        if (other.least, self.segment, self.time) > (self.least, other.segment, other.time) {
            *self = other;
        }
        self.most = most;
    }

    fn exact(self) -> Option<Bytes> {
        self.most.filter(|most| *most == self.least)
    }
}

#[derive(Clone, Copy)]
struct PhaseFold {
    high: PeakBounds,
    net: Bytes,
    count: i64,
}

#[derive(Default)]
struct Phases(BTreeMap<Phase, PhaseFold>);

impl Phases {
    fn add(&mut self, more: PhaseFold) {
        let join = |phase: &mut PhaseFold| {
            phase.high.raise(more.high);
            phase.net += more.net;
            phase.count = phase.count.saturating_add(more.count);
        };
        self.0.entry(more.high.phase).and_modify(join).or_insert(more);
    }

    fn summaries(&self) -> BTreeMap<Phase, PhaseSummary> {
        let summary = |&PhaseFold { high, net, count }| PhaseSummary {
            peak_bytes: high.exact(),
            at_least_bytes: high.least,
            step: high.step,
            segment: high.segment,
            net_bytes: net,
            count,
        };
        self.0.iter().map(|(phase, fold)| (*phase, summary(fold))).collect()
    }
}

/// The phases of all stages of one kind.
struct KindFold {
    kind: Option<StageKind>,
    segments: BTreeSet<i32>,
    phases: Phases,
}

/// The highest peak whose blocks are known.
struct PeakWithBlocks {
    high: PeakBounds,
    held: PeakContents,
}

#[derive(Default)]
pub struct DeviceFold {
    row: Option<DeviceRow>,
    phases: Phases,
    kinds: Vec<KindFold>,
    listed: Option<PeakWithBlocks>,
    allocator: Option<AllocatorSummary>,
    /// Retries and OOMs of the processes before the current one. torch counts them for each process.
    earlier_failures: (i64, i64),
    pub lines: LineFold,
    pub movement: MovementFold,
}

impl DeviceFold {
    pub fn uuid(&self) -> Option<&str> {
        self.row.as_ref()?.uuid.as_deref()
    }

    pub fn highest(&self) -> Bytes {
        self.phases.0.values().map(|phase| phase.high.least).max().unwrap_or_default()
    }

    /// Neither the tap nor torch's counters have given a figure for it.
    pub fn is_unmeasured(&self) -> bool {
        self.phases.0.is_empty() && self.row.as_ref().is_some_and(|row| row.source == Source::Counters)
    }

    /// Takes a segment's last row on the device. If any segment was measured without the tap, that is the
    /// source of the whole run.
    pub fn describe(&mut self, row: DeviceRow) {
        if self.row.as_ref().is_none_or(|known| known.source == Source::Tap) {
            let uuid = row.uuid.clone().or_else(|| self.row.take()?.uuid);
            self.row = Some(DeviceRow { uuid, ..row });
        }
    }

    pub fn add_phase(&mut self, stage: &StageReport, total: PhaseTotal) {
        let PhaseTotal { least, most, time, step, phase, net, count, .. } = total;
        self.movement.transfers.count_phase(stage.segment, phase, count);
        let high = PeakBounds { least, most, segment: stage.segment, time, step, phase };
        self.add(stage, PhaseFold { high, net, count });
    }

    /// Takes a segment's peaks. They raise the phases too, since a job that was killed can have written a
    /// peak and not the `phases` rows of its step.
    pub fn add_peaks(&mut self, stage: &StageReport, peaks: &[PeakRow], sites: &SiteIndex) {
        let high = |peak: &PeakRow| PeakBounds {
            least: peak.bytes,
            most: Some(peak.bytes),
            segment: stage.segment,
            time: Micros(i64::MAX),
            step: peak.step,
            phase: peak.phase,
        };
        for peak in peaks {
            self.add(stage, PhaseFold { high: high(peak), net: Bytes::ZERO, count: 0 });
        }
        if let Some(peak) = peaks.iter().max_by_key(|peak| (peak.bytes, std::cmp::Reverse(peak.event)))
            && self.listed.as_ref().is_none_or(|listed| peak.bytes > listed.high.least)
        {
            self.listed = Some(PeakWithBlocks { high: high(peak), held: peak_contents(peak, sites) });
        }
    }

    /// The segments that follow were written by another process, whose counts of failures start from zero.
    pub fn new_process(&mut self) {
        self.earlier_failures = self.allocator.map_or((0, 0), |summary| (summary.retries, summary.ooms));
    }

    pub fn add_allocator(&mut self, row: &AllocatorRow) {
        let summary = self.allocator.get_or_insert_default();
        summary.peak_reserved_bytes = summary.peak_reserved_bytes.max(row.peak_reserved_bytes);
        summary.max_inactive_split_bytes = summary.max_inactive_split_bytes.max(row.inactive_split_bytes);
        summary.retries = summary.retries.max(self.earlier_failures.0.saturating_add(row.retries));
        summary.ooms = summary.ooms.max(self.earlier_failures.1.saturating_add(row.ooms));
    }

    fn add(&mut self, stage: &StageReport, phase: PhaseFold) {
        self.phases.add(phase);
        let at = self.kinds.iter().position(|fold| fold.kind == stage.kind).unwrap_or_else(|| {
            self.kinds.push(KindFold {
                kind: stage.kind,
                segments: BTreeSet::new(),
                phases: Phases::default(),
            });
            self.kinds.len() - 1
        });
        self.kinds[at].segments.insert(stage.segment);
        self.kinds[at].phases.add(phase);
    }

    pub fn finish(self, device: Device, stages: &[StageReport], reasons: &UnmeasuredReasons) -> DeviceReport {
        let highest = self.phases.0.values().map(|phase| phase.high).reduce(|mut a, b| {
            a.raise(b);
            a
        });
        let source = self.row.as_ref().map_or(Source::Tap, |row| row.source);
        let peak = highest.map(|highest| {
            let listed = self.listed.filter(|listed| Some(listed.high.least) == highest.exact());
            let (at, held) = listed
                .map_or_else(|| (highest, PeakContents::default()), |listed| (listed.high, listed.held));
            let stage = stages.iter().find(|stage| stage.segment == at.segment).and_then(|stage| stage.kind);
            PeakReport {
                bytes: highest.exact(),
                at_least_bytes: highest.least,
                stage,
                step: at.step,
                phase: at.phase,
                held,
                segment: at.segment,
                framework: stages
                    .iter()
                    .find(|each| each.segment == at.segment)
                    .map_or(Framework::Lightning, |each| each.framework),
                stage_repeats: stages.iter().filter(|other| other.kind == stage).count() > 1,
            }
        });
        let movement = self.movement.finish(device, reasons);
        let by_stage = self.kinds.iter().map(|fold| StagePhases {
            stage: fold.kind,
            stages: fold.segments.len(),
            phases: fold.phases.summaries(),
        });
        let (reason, uuid) = self.row.map(|row| (row.reason, row.uuid)).unwrap_or_default();
        DeviceReport {
            device,
            source,
            reason,
            uuid,
            peak,
            phases: self.phases.summaries(),
            phases_by_stage: by_stage.collect(),
            allocator: self.allocator,
            lines: (source == Source::Tap).then(|| self.lines.finish()),
            movement,
            ledger: None,
        }
    }
}
