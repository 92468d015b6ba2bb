//! Merges the ranks of a recording into one [`Report`], and renders it.
//!
//! This crate knows a job only through its files. What they do not hold is `None`, never zero.
//!
//! Each layer imports only from those above it, which `tests/layers.rs` enforces:
//!
//! | Layer | Its job |
//! |---|---|
//! | `model`, `words` | The report's types, and how their values are spelled |
//! | `read` | Turns files into facts |
//! | `evidence` | Derives measures from the facts |
//! | `plan` | Says what a job would need after a change |
//! | `advice` | The wording that diagnoses share, and the fixes that `plan` works out |
//! | `diagnoses` | Each turns evidence into findings, and knows of no other |
//! | `findings` | Relates findings to each other |
//! | `merge` | Runs the layers above over all ranks |
//! | `diff`, `check` | Compare a report with another, or with limits |
//! | `watch` | Follows a running job |
//! | `render`, `cli` | Text, JSON and HTML, and the command that prints them |

mod advice;
mod check;
pub mod cli;
pub mod diagnoses;
mod diff;
mod evidence;
mod findings;
mod merge;
pub mod model;
pub mod planning;
mod read;
pub mod render;
mod watch;
mod words;

pub use cli::in_job::{StageSummary, alarm, summary};
pub use cli::plan::plan;
pub use merge::{ArrowTable, MergedRun, Progress, list, merge};
pub use model::Report;
pub use planning::{changes_to_make, matching_modules};
pub use read::ReportError;
