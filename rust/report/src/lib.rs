//! Merges the ranks of a recording into one [`Report`], and renders it.
//!
//! This crate knows a job only through its files. What they do not hold is `None`, never zero.

pub mod cli;
mod dating;
pub mod diagnoses;
mod evidence;
mod gpus;
mod imbalance;
mod ledger;
mod mean;
mod merge;
pub mod model;
mod rank;
pub mod render;
mod words;

pub use merge::{Error, alarm, list, merge, summary};
pub use model::Report;
