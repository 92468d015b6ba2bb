//! The outcome of one check, and what the checks share.

use memprof_format::{Bytes, Device};

use crate::model::{DeviceReport, Finding, LineBytes, PeakReport, RankReport, Report};
use crate::words;

/// What a verdict is on.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Recording,
    Peak,
    Increase,
    Host,
    Imbalance,
    Findings,
}

pub struct Verdict<'a> {
    pub subject: Subject,
    pub passed: bool,
    pub text: String,
    pub grounds: Grounds<'a>,
}

/// What is behind a failure.
pub enum Grounds<'a> {
    None,
    Peak(Vec<LineBytes>),
    /// Differences between two peaks.
    Gap(Vec<LineBytes>),
    /// Further paragraphs on related findings, and the finding to fix.
    Finding(Vec<String>, &'a Finding),
}

impl Subject {
    pub(super) fn verdict(self, passed: bool, text: impl Into<String>) -> Verdict<'static> {
        Verdict { subject: self, passed, text: text.into(), grounds: Grounds::None }
    }

    pub(super) fn passes(self, text: impl Into<String>) -> Verdict<'static> {
        self.verdict(true, text)
    }

    pub(super) fn fails(self, text: impl Into<String>) -> Verdict<'static> {
        self.verdict(false, text)
    }
}

/// The training device, and any other GPU that the rank used.
pub fn judged(rank: &RankReport) -> impl Iterator<Item = (&DeviceReport, &PeakReport)> {
    let peaks = rank.devices.iter().filter_map(|device| Some((device, device.peak.as_ref()?)));
    peaks.filter(|(device, peak)| {
        Some(device.device) == rank.training_device
            || (device.device != Device::Cpu && peak.at_least_bytes > Bytes::ZERO)
    })
}

/// "Ranks 0-3", or nothing if no rank is so.
pub fn ranks_that(report: &Report, are: impl Fn(&RankReport) -> bool) -> Option<String> {
    let ranks: Vec<_> = report.ranks.iter().filter(|rank| are(rank)).map(|rank| rank.rank).collect();
    (!ranks.is_empty()).then(|| words::capitalized(&words::ranks(ranks)))
}
