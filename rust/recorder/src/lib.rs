//! Folds allocator events into small tables as they happen, and streams those to disk.
//!
//! One lock guards the [`Engine`]. It is taken inside torch's allocator, so whoever holds it must
//! not call torch, wait for the GIL, or do I/O. The disk, NVML and `/proc` each have a thread, which may
//! stall for ever without holding up training.

mod counters;
mod engine;
mod host;
mod meter;
mod nvml;
mod outbox;
mod recorder;
mod sampling;
mod shortages;
mod sites;
mod source;
mod tally;
mod tapped;
mod transfers;
mod trouble;
pub mod watch;
mod writer;

pub use engine::{Engine, Found, Holder, LiveBlock, Position};
pub use host::HostFacts;
pub use meter::AllocatorStats;
pub use nvml::Gpus;
pub use recorder::{Config, Fault, Recorder};
pub use sites::{Marker, MarkerKind, Place, Rules};
pub use tapped::{Owner, set_collecting};
