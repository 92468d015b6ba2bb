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
    #[serde(skip)]
    pub segment: i32,
    pub time: Micros,
    pub step: Step,
    pub net: Bytes,
    pub count: i64,
}

impl PhaseTotal {
    /// Of equal peaks, the earlier is kept.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        let is_higher = (other.least, self.segment, self.time) > (self.least, other.segment, other.time);
        Self {
            most: self.most.zip(other.most).map(|(a, b)| a.max(b)),
            net: self.net + other.net,
            count: self.count.saturating_add(other.count),
            ..if is_higher { other } else { self }
        }
    }

    /// The peak, unless torch's counters only bound it.
    pub fn exact(self) -> Option<Bytes> {
        self.most.filter(|most| *most == self.least)
    }
}

#[derive(Default)]
pub struct PhaseTotals(BTreeMap<(Device, Phase), PhaseTotal>);

impl PhaseTotals {
    pub fn add(&mut self, row: &PhaseRow) {
        let PhaseRow { device, phase, step, time_us: time, net_bytes: net, .. } = *row;
        // Whether a sampled step's peak counts is the recorder's decision: it lists those that do.
        let least = if row.sampled { Bytes::ZERO } else { row.peak_bytes };
        let most = row.slack_bytes.map(|slack| least + slack);
        let total = PhaseTotal { device, phase, least, most, segment: 0, time, step, net, count: 1 };
        self.0.entry((device, phase)).and_modify(|sum| *sum = sum.plus(total)).or_insert(total);
    }

    pub fn finish(self) -> Vec<PhaseTotal> {
        self.0.into_values().collect()
    }
}
