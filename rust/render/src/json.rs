//! JSON for programs.

use serde::Serialize;

/// # Panics
/// Never for a report, a plan or a diff, in which every key is a string.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("a report is valid JSON") + "\n"
}
