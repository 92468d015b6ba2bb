//! Merges the ranks of a recording into one [`Report`], and renders it.
//!
//! This crate knows a job only through its files. What they do not hold is `None`, never zero.

mod advice;
mod check;
pub mod cli;
pub mod diagnoses;
mod diff;
mod evidence;
mod findings;
mod merge;
pub mod model;
mod read;
pub mod render;
mod words;

pub use cli::in_job::{alarm, summary};
pub use merge::{ArrowTable, MergedRun, Progress, merge};
pub use model::Report;
pub use read::ReportError;
pub use read::runs::list;
