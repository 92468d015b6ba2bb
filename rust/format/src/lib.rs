//! The files of a recording: their tables, how they are written, and how they are found and read.
//!
//! The recorder and the report meet only here. A recording made by a release must open in every
//! later one, so a table may gain nullable columns and the format may gain tables, but anything
//! else needs a new [`VERSION`]. `docs/reference/format.md` is the published description.

mod checksum;
mod columns;
mod constants;
mod discover;
mod disk_thread;
mod error;
mod export;
mod follow;
mod journal;
mod limits;
pub mod module_path;
mod names;
mod panics;
mod phase_totals;
mod pieces;
mod reader;
mod seal;
mod sealed;
mod table;
pub mod tables;
mod trace_reader;
mod units;
mod vocabulary;
mod writer;

pub use discover::{Run, find_runs};
pub use error::Error;
pub use export::Export;
pub use follow::{Flush, Follower, News};
pub use journal::Frame;
pub use names::rank_folder;
pub use panics::catch_panic;
pub use phase_totals::PhaseTotal;
pub use reader::{RankReader, SegmentReader};
pub use sealed::FileCache;
pub use table::Table;
pub use units::{Bytes, Micros, Rank, SiteId, StackId, Step};
pub use vocabulary::{Category, Device, Direction, Framework, Phase, Source, StageKind, Status};
pub use writer::{JOURNAL_LIMIT, SegmentWriter};

/// The format version, stored in every journal's header and every Parquet file's metadata.
pub const VERSION: u32 = 1;
