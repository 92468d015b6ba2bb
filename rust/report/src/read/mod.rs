//! Turns a run's files into facts.

mod activity;
mod device;
mod error;
pub mod gpus;
mod host;
pub mod ledger;
mod lines;
mod mean;
mod movement;
mod nvml;
mod peak_contents;
pub mod rank;
pub mod runs;
mod sites;

pub use error::ReportError;
pub use sites::SiteIndex;
