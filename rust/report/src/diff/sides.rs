//! The two peaks that are compared, and how a size differs between them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::Bytes;
use serde::Serialize;

use crate::model::{DeviceReport, PeakReport, RankReport, Report};

/// One device of one rank of a run.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub report: &'a Report,
    pub rank: &'a RankReport,
    pub device: &'a DeviceReport,
    pub peak: &'a PeakReport,
}

#[derive(Clone, Copy, Serialize)]
#[allow(clippy::struct_field_names, reason = "these are JSON keys")]
pub struct SizeChange {
    pub a_bytes: Bytes,
    pub b_bytes: Bytes,
    pub change_bytes: Bytes,
}

impl SizeChange {
    pub fn new(a_bytes: Bytes, b_bytes: Bytes) -> Self {
        Self { a_bytes, b_bytes, change_bytes: b_bytes - a_bytes }
    }

    /// Sorts the largest change first, up or down.
    pub fn order(self) -> Reverse<(u64, Bytes)> {
        Reverse((self.change_bytes.0.unsigned_abs(), self.b_bytes))
    }
}

/// The keys that hold something in either run, the largest change first.
pub fn changes<K: Ord>(
    a: impl IntoIterator<Item = (K, Bytes)>,
    b: impl IntoIterator<Item = (K, Bytes)>,
) -> impl Iterator<Item = (K, SizeChange)> {
    let mut sums = BTreeMap::<K, (Bytes, Bytes)>::new();
    a.into_iter().for_each(|(key, bytes)| sums.entry(key).or_default().0 += bytes);
    b.into_iter().for_each(|(key, bytes)| sums.entry(key).or_default().1 += bytes);
    sums.retain(|_, sizes| *sizes != Default::default());
    let mut rows: Vec<_> = sums.into_iter().map(|(key, (a, b))| (key, SizeChange::new(a, b))).collect();
    rows.sort_by_key(|(_, change)| change.order());
    rows.into_iter()
}
