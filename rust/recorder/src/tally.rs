//! The peak and net change of each phase of the open step, on one device.

use memprof_format::tables::PhaseRow;
use memprof_format::{Bytes, Device, Micros, Phase};
use strum::{EnumCount, VariantArray};

use crate::Position;

#[derive(Clone, Copy)]
struct Entry {
    opened: Micros,
    peak: Bytes,
    /// The most that the true peak can be, if that is known.
    ceiling: Option<Bytes>,
    net: Bytes,
    sampled: bool,
}

#[derive(Default)]
pub struct Tally([Option<Entry>; Phase::COUNT]);

impl Tally {
    /// A phase's high starts from what is live when it opens.
    pub fn open(&mut self, phase: Phase, now: Micros, total: Bytes) {
        let new = Entry { opened: now, peak: total, ceiling: Some(total), net: Bytes::ZERO, sampled: false };
        self.0[phase as usize].get_or_insert(new);
        self.count(phase, Bytes::ZERO, total, Some(total));
    }

    /// Books a change in which the total reached at least `peak` and at most `ceiling`.
    pub fn count(&mut self, phase: Phase, change: Bytes, peak: Bytes, ceiling: Option<Bytes>) {
        if let Some(entry) = &mut self.0[phase as usize] {
            entry.net += change;
            entry.peak = entry.peak.max(peak);
            entry.ceiling = entry.ceiling.zip(ceiling).map(|(old, new)| old.max(new));
        }
    }

    pub fn mark_sampled(&mut self, phase: Phase) {
        if let Some(entry) = &mut self.0[phase as usize] {
            entry.sampled = true;
        }
    }

    pub fn take_rows(&mut self, device: Device, position: Position) -> impl Iterator<Item = PhaseRow> {
        let entries = Phase::VARIANTS.iter().zip(std::mem::take(&mut self.0));
        entries.filter_map(move |(&phase, entry)| {
            entry.map(|entry| PhaseRow {
                step: position.step,
                validation_batch: position.validation_batch,
                device,
                phase,
                time_us: entry.opened,
                peak_bytes: entry.peak,
                slack_bytes: entry.ceiling.map(|ceiling| ceiling - entry.peak),
                net_bytes: entry.net,
                sampled: entry.sampled,
            })
        })
    }
}
