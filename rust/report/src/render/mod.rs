//! Turns a report into text or JSON. Nothing here computes a figure that the report lacks.

mod text;

pub use text::{account, clean, lines, list, overview, ranks, summary, traffic};

use crate::Report;

/// # Panics
/// Never: every key of a report is a string.
pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report is valid JSON") + "\n"
}
