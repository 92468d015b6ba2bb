//! Memory that is in none of torch's tensors: how much a process gains of it, what holds that, and where.

use serde::{Deserialize, Serialize};
use strum::EnumString;

use crate::{Bytes, Device, SiteId, Step};

/// One reading between two batches. Each size is the change since the segment's first reading.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FootprintRow {
    pub device: Device,
    pub step: Step,
    /// The batches that had ended by then, validation's included.
    pub batches: i64,
    /// In use outside torch's tensors. On the CPU that is this process's private, resident memory. On a GPU
    /// it is the whole card's use, less this process's reserve.
    pub gained_bytes: Bytes,
    /// Released by the program, and still held by the C library's allocator.
    pub freed_bytes: Option<Bytes>,
    /// As `gained_bytes`, for address space. That stands still while an old buffer is first written to.
    pub mapped_bytes: Option<Bytes>,
}

/// What the memory behind a holder consists of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Contents {
    /// Arrays and Python objects, whose sizes are known.
    Objects,
    /// Native libraries' objects. Their size is what the process gained beyond all known sizes.
    Native,
    /// The nodes of autograd graphs, whose size is inferred in the same way.
    Graph,
    /// Reference cycles that nothing leads to.
    Garbage,
    /// No holder was found. The row has the rest of the process's gain.
    Unknown,
}

/// One holder's part of what a process gained between its first census of Python's objects and a later one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutsideHolderRow {
    pub device: Device,
    /// The process id of a data loader's worker. Null for the rank itself.
    pub worker: Option<i64>,
    /// Numbers that process's censuses.
    pub census: i32,
    pub step: Step,
    /// The batches that the process had ended by the first census, and by this one.
    pub first_batches: i64,
    pub batches: i64,
    /// The `gained_bytes` of its footprint at this census.
    pub footprint_bytes: Bytes,
    pub contents: Contents,
    /// Empty where there is no variable. The parts of one census sum to the process's gain.
    pub path: String,
    /// What it cost at the first census, and what it has gained since.
    pub first_bytes: Bytes,
    pub grown_bytes: Bytes,
    /// Null if it is no container.
    pub first_items: Option<i64>,
    pub items: Option<i64>,
    /// The length at which it begins to drop old items.
    pub max_items: Option<i64>,
    /// The size of a buffer that was allocated before the first census, and is being filled.
    pub max_bytes: Option<Bytes>,
    /// It is reached through a data loader.
    pub in_dataset: bool,
}

/// The line under which a holder grew, or with an empty `path` the process itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutsideLineRow {
    pub device: Device,
    pub in_worker: bool,
    pub path: String,
    pub site: SiteId,
    /// Another line that took as much, where it cannot be told which of the two gave it back.
    pub rival_site: Option<SiteId>,
}

/// Large data in a rank's private memory. It is only looked for where a node has several ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LargeDataRow {
    pub path: String,
    pub bytes: Bytes,
    /// A checksum of a few samples. Ranks with the same data have the same.
    pub digest: i64,
}

/// What NCCL's communicators hold on a GPU, by NCCL's own count. It has a row when that changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NcclRow {
    pub device: Device,
    pub step: Step,
    pub bytes: Bytes,
}
