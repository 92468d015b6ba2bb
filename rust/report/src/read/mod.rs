//! Turns a run's files into facts: each rank's part of the report, and each segment's rows. It judges
//! nothing.
//!
//! Tables that grow with the job's length are folded as they stream by, so memory does not grow with them.
//! A damaged file costs its own rows and no others. Only `migrate` knows that older recordings lack columns.

mod activity;
mod device;
mod error;
pub mod gpus;
pub mod host;
mod ledger;
mod lines;
pub mod liveness;
mod mean;
mod migrate;
mod movement;
mod nvml;
mod origins;
pub mod own_lines;
mod peak_contents;
mod phase_peaks;
mod pool;
mod post_mortem;
mod rank;
pub mod runs;
mod segment;
pub mod setup;
mod sites;
mod stage;
mod trace;
mod transfers;

pub use error::ReportError;
pub use origins::{Origin, shown_place};
pub use phase_peaks::{ByStep, phase_peaks};
pub use pool::{in_own_pool, on_this_thread};
pub use post_mortem::PostMortem;
pub use rank::{RankFacts, read_rank};
pub use segment::{SampleObserver, SegmentFacts};
pub use sites::SiteIndex;
pub use trace::Trace;
