//! Merges the ranks of a recording into one [`Report`], and renders it.
//!
//! This crate knows a job only through its files. What they do not hold is `None`, never zero.

mod causes;
mod check;
pub mod cli;
mod dating;
pub mod diagnoses;
mod diff;
mod error;
mod evidence;
mod gpus;
mod imbalance;
mod in_job;
mod ledger;
mod mean;
mod merge;
pub mod model;
mod progress;
mod rank;
mod recording;
pub mod render;
mod runs;
mod series;
mod words;

pub use error::Error;
pub use in_job::{alarm, summary};
pub use merge::merge;
pub use model::Report;
pub use progress::Progress;
pub use recording::{ArrowTable, Recording};
pub use runs::list;
