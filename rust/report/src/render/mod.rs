//! Turns a report into text, JSON or a web page. Only the page and the traces read more than the report
//! holds.

mod check;
mod diff;
mod explain;
mod html;
mod module_tree;
mod text;
pub(crate) mod traces;
pub(crate) mod watch;

pub(crate) use check::{check, check_json, verdict};
pub(crate) use diff::diff;
pub(crate) use explain::codes;
pub(crate) use html::diff::diff as diff_page;
pub use html::{Html, html};
use serde::Serialize;
pub use text::{account, clean, lines, list, overview, plan, ranks, summary, traffic};

/// # Panics
/// Never for a report or a diff, in which every key is a string.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("a report is valid JSON") + "\n"
}
