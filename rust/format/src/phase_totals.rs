//! What the rows of `phases` come to for each device and phase.
//!
//! That table is most of a recording. Sealing leaves its totals in the file's metadata, so that a
//! report on a thousand ranks need not decode it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tables::PhaseRow;
use crate::{Bytes, Device, Micros, Phase, Step};

pub const KEY: &str = "memprof.phase_totals";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseTotal {
    pub device: Device,
    pub phase: Phase,
    /// The bounds of the highest peak.
    pub least: Bytes,
    pub most: Option<Bytes>,
    /// When `least` was first reached.
    pub time: Micros,
    pub step: Step,
    pub net: Bytes,
    pub count: i64,
}

#[derive(Default)]
pub struct PhaseTotals(BTreeMap<(Device, Phase), PhaseTotal>);

impl PhaseTotals {
    pub fn add(&mut self, row: &PhaseRow) {
        let PhaseRow { device, phase, step, time_us: time, net_bytes: net, .. } = *row;
        // Whether a sampled step's peak counts is the recorder's decision: it lists those that do.
        let least = if row.sampled { Bytes::ZERO } else { row.peak_bytes };
        let most = row.slack_bytes.map(|slack| least + slack);
        let empty = PhaseTotal { device, phase, least, most, time, step, net: Bytes::ZERO, count: 0 };
        let total = self.0.entry((device, phase)).or_insert(empty);
        if (least, total.time) > (total.least, time) {
            (total.least, total.time, total.step) = (least, time, step);
        }
        total.most = total.most.zip(most).map(|(a, b)| a.max(b));
        total.net += net;
        total.count += 1;
    }

    pub fn finish(self) -> Vec<PhaseTotal> {
        self.0.into_values().collect()
    }
}
