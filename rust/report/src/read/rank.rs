//! Reads one rank's files into its report. Ranks are read in parallel, each on its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use super::device::DeviceFold;
use super::movement::UnmeasuredReasons;
use super::{SiteIndex, host};
use memprof_format::tables::{
    DeviceRow, HostSampleRow, NoteRow, PeakRow, ProgressRow, SegmentRow, SiteTotalRow, SourceRow, TrafficRow,
    TransferRow,
};
use memprof_format::{Bytes, Device, Rank, SegmentReader, Status};

use super::gpus::GpuFold;
use super::ledger::GpuReading;
use crate::diagnoses;
use crate::evidence::SegmentFacts;
use crate::model::{Finding, HeldLine, HostMemory, RankReport, SourceText, StageReport};

/// How every note on NVML begins.
pub const GPU_NOTE: &str = "GPU figures are missing: ";

/// What follows their number.
pub const DROPPED_NOTE: &str = "rows were dropped because the disk was too slow, so some steps are missing";

const MAX_HELD_LINES: usize = 32;

/// A rank's report, and what can only be finished once all ranks are known.
pub struct Loaded {
    pub report: RankReport,
    pub findings: Vec<Finding>,
    pub gpus: BTreeMap<String, GpuFold>,
    pub readings: BTreeMap<Device, GpuReading>,
}

#[derive(Default)]
pub struct RankFold {
    identity: Option<SegmentRow>,
    stages: Vec<StageReport>,
    notes: Vec<String>,
    reasons: UnmeasuredReasons,
    host: Option<HostMemory>,
    findings: Vec<Finding>,
    held_lines: Vec<HeldLine>,
    pub devices: BTreeMap<Device, DeviceFold>,
    pub gpus: BTreeMap<String, GpuFold>,
    pub readings: BTreeMap<Device, GpuReading>,
}

/// `None` if nothing of the rank could be read. All ranks run the same code, so they share `source`.
pub fn load<'a>(
    rank: Rank,
    segments: impl IntoIterator<Item = &'a SegmentReader>,
    source: &Mutex<SourceText>,
) -> Option<Loaded> {
    let mut fold = RankFold::default();
    let mut read: Vec<_> = segments.into_iter().map(|segment| (segment, stage(segment))).collect();
    // A script that only launches workers takes itself for rank 0, which one of them then is.
    let workers: BTreeSet<_> = read
        .iter()
        .map(|(_, (stage, ..))| stage)
        .filter(|stage| !stage.is_idle_script())
        .map(|stage| stage.pid)
        .collect();
    read.retain(|(_, (stage, ..))| {
        workers.is_empty() || workers.contains(&stage.pid) || stage.status == Status::Oom
    });
    let segments: Vec<_> = read.iter().map(|(segment, _)| *segment).collect();
    for (segment, (stage, identity, progress)) in read {
        fold.add_stage(segment, stage, identity, progress);
    }
    // The Tuner's trials fill the device on purpose, and would hide the job that follows them.
    let tunes: Vec<_> = fold.stages.iter().map(|stage| stage.is("tune")).collect();
    let only_tunes = fold.stages.iter().all(|stage| stage.is("tune") || stage.is_idle_script());
    let mut last_pid = None;
    for (index, segment) in segments.into_iter().enumerate() {
        let (sites, mut evidence) = (SiteIndex::read(segment), SegmentFacts::read(segment));
        if !tunes[index] || only_tunes {
            let pid = fold.stages[index].pid;
            if std::mem::replace(&mut last_pid, pid) != pid {
                fold.devices.values_mut().for_each(DeviceFold::new_process);
            }
            fold.add_memory(segment, &sites, &mut evidence);
            fold.add_movement(segment, &sites);
            segment.scan_borrowed(|row: &HostSampleRow| {
                evidence.host.add(row);
                host::add(fold.host.get_or_insert_default(), row);
            });
            evidence.host.end_worker_set();
            fold.add_gpus(segment, pid, &mut evidence);
        }
        fold.diagnose(index, &evidence, &sites);
        let rows = segment.rows::<SourceRow>();
        let mut source = source.lock().unwrap_or_else(PoisonError::into_inner);
        for row in rows {
            source.entry(row.file.into()).or_default().entry(row.line).or_insert(row.text);
        }
    }
    (fold.identity.is_some() || !fold.devices.is_empty()).then(|| fold.finish(rank))
}

/// How a segment went, with who recorded it and its last word.
pub fn stage(segment: &SegmentReader) -> (StageReport, Option<SegmentRow>, Option<ProgressRow>) {
    let (identity, progress) = (segment.last::<SegmentRow>(), segment.last::<ProgressRow>());
    let stopped = progress.as_ref().filter(|progress| progress.status != Status::Finished);
    let stage = StageReport {
        stage: identity.as_ref().map(|identity| identity.stage.to_string()),
        status: progress.as_ref().map_or(Status::Unfinished, |progress| progress.status),
        steps: progress.as_ref().map_or(0, |progress| progress.finished_steps),
        error: stopped.and_then(|progress| progress.error.clone()),
        last_step: stopped.map(|progress| progress.step),
        last_phase: stopped.map(|progress| progress.phase),
        pid: identity.as_ref().map(|identity| identity.pid),
        segment: segment.number,
    };
    (stage, identity, progress)
}

/// The worst status, and the finished training batches.
pub fn outcome(stages: &[StageReport]) -> (Status, i64) {
    let fits = stages.iter().filter(|stage| stage.trains());
    let status = stages.iter().map(|stage| stage.status).max().unwrap_or(Status::Unfinished);
    (status, fits.map(|stage| stage.steps).fold(0, i64::saturating_add))
}

impl RankFold {
    pub fn device(&mut self, device: Device) -> &mut DeviceFold {
        self.devices.entry(device).or_default()
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn add_stage(
        &mut self,
        segment: &SegmentReader,
        stage: StageReport,
        identity: Option<SegmentRow>,
        progress: Option<ProgressRow>,
    ) {
        self.stages.push(stage);
        let known = self.identity.take();
        self.identity = known.into_iter().chain(identity).min_by_key(|row| row.training_device.is_empty());
        if let Some(dropped) = progress.map(|progress| progress.dropped_rows).filter(|dropped| *dropped > 0) {
            self.note(format!("{dropped} {DROPPED_NOTE}"));
        }
        segment.scan(|row: NoteRow| match row.topic.as_str() {
            NoteRow::NVML => self.note(format!("{GPU_NOTE}{}", row.message)),
            NoteRow::STACKS => self.note(format!("Lines are missing: {}", row.message)),
            NoteRow::TRANSFERS => self.reasons.transfers = Some(row.message),
            NoteRow::TRAFFIC => self.reasons.traffic = Some(row.message),
            _ => self.note(row.message),
        });
    }

    fn add_movement(&mut self, segment: &SegmentReader, sites: &SiteIndex) {
        for row in segment.last_of_each(|row: &TransferRow| (row.device, row.site, row.direction)) {
            self.device(row.device).movement.add_transfer(&row, sites);
        }
        segment
            .scan(|row: TrafficRow| self.device(row.device).movement.add_traffic(segment.number, row, sites));
    }

    fn add_memory(&mut self, segment: &SegmentReader, sites: &SiteIndex, evidence: &mut SegmentFacts) {
        for row in segment.last_of_each(|row: &DeviceRow| row.device) {
            self.device(row.device).describe(row);
        }
        for total in segment.phase_totals() {
            self.device(total.device).add_phase(segment.number, total);
        }
        evidence.peaks = segment.last_of_each(|row: &PeakRow| (row.device, row.phase, row.first_step));
        for peaks in evidence.peaks.chunk_by(|a, b| a.device == b.device) {
            self.device(peaks[0].device).add_peaks(segment.number, peaks, sites);
        }
        for row in segment.last_of_each(|row: &SiteTotalRow| (row.device, row.site)) {
            self.device(row.device).lines.add(&row, sites);
            evidence.allocations.insert((row.device, row.site), row.allocations);
        }
    }

    /// A rank that does not say most likely trained on its fullest GPU, if it used one.
    fn training_device(&self) -> Option<Device> {
        let fullness = |(device, fold): &(&Device, &DeviceFold)| {
            (**device != Device::Cpu && fold.highest() > Bytes::ZERO, fold.highest())
        };
        match self.identity.as_ref().filter(|identity| !identity.training_device.is_empty()) {
            Some(identity) => identity.training_device.parse().ok(),
            None => self.devices.iter().max_by_key(fullness).map(|(device, _)| *device),
        }
    }

    fn diagnose(&mut self, stage: usize, evidence: &SegmentFacts, sites: &SiteIndex) {
        let training = self.training_device();
        let devices: BTreeSet<_> =
            self.devices.keys().copied().chain(training).chain([Device::Cpu]).collect();
        for device in devices {
            let case = evidence.case(&self.stages[stage], sites, device, Some(device) == training);
            self.findings.extend(diagnoses::examine(&case));
            self.held_lines.extend(case.held_lines());
        }
        self.findings = diagnoses::unite(std::mem::take(&mut self.findings));
        self.held_lines.truncate(MAX_HELD_LINES);
    }

    fn finish(mut self, rank: Rank) -> Loaded {
        let training_device = self.training_device();
        if let Some(name) = self
            .identity
            .as_ref()
            .filter(|row| training_device.is_none() && !row.training_device.is_empty())
            .map(|row| row.training_device.clone())
        {
            self.note(format!("The model ran on {name}, and only the CPU and CUDA are measured"));
        }
        let stage_of = |number| self.stages.iter().find(|stage| stage.segment == number)?.stage.clone();
        let mut devices: Vec<_> = self
            .devices
            .into_iter()
            .map(|(device, fold)| fold.finish(device, stage_of, &self.reasons))
            .collect();
        for peak in devices.iter_mut().filter_map(|device| device.peak.as_mut()) {
            peak.stage_repeats = self.stages.iter().filter(|stage| stage.stage == peak.stage).count() > 1;
        }
        devices.sort_by_key(|device| Some(device.device) != training_device);
        let stages = self.stages;
        let (status, steps) = outcome(&stages);
        let host = self.identity.map(|identity| identity.host);
        let report = RankReport {
            rank,
            host,
            status,
            steps,
            stages,
            notes: self.notes,
            devices,
            host_memory: self.host,
            training_device,
            held_lines: self.held_lines,
        };
        diagnoses::settle(&mut self.findings, &report);
        Loaded { report, findings: self.findings, gpus: self.gpus, readings: self.readings }
    }
}
