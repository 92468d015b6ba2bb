//! The report's verdicts.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Bytes, Category, Device, Rank};
use serde::Serialize;
use strum::Display;

use super::{LineBytes, Place};

/// From least to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    #[default]
    Info,
    Warning,
    Error,
}

/// One cause, on all the ranks that have it. The figures are those of the worst of them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    pub ranks: Vec<Rank>,
    pub device: Option<Device>,
    /// Each diagnosis's page says what this counts.
    pub bytes: Option<Bytes>,
    pub holder: Option<String>,
    pub message: String,
    pub fix: String,
    /// Where the memory was allocated, innermost line first.
    pub stack: Vec<StackLine>,
    /// The message's other numbers, by the names on the diagnosis's page.
    pub figures: BTreeMap<&'static str, i64>,
    /// Which of the diagnosis's kinds this is, where its page lists some.
    pub kind: Option<&'static str>,
    /// The code of the finding that this one is a symptom of.
    pub cause: Option<&'static str>,
    /// What was live when a request failed.
    pub by_line: Option<Vec<LineBytes>>,
    pub by_category: Option<BTreeMap<Category, Bytes>>,
    /// Findings with the same code and subject are one.
    #[serde(skip)]
    pub subject: String,
    /// Which of those speaks for the rest: the highest. `bytes` counts where this is `None`.
    #[serde(skip)]
    pub weight: Option<i64>,
    /// The rank that does, where it is known.
    #[serde(skip)]
    pub figures_of: Option<Rank>,
    /// The job should be told while it runs.
    #[serde(skip)]
    pub urgent: bool,
}

/// What is known of the blocks of one line.
#[derive(Clone, Debug)]
pub struct HeldLine {
    pub place: Place,
    pub stack: Vec<StackLine>,
    pub holder: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StackLine {
    pub file: Arc<str>,
    pub line: i32,
    pub function: Arc<str>,
}
