//! Work that is done for a line while the line itself is not running.

use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::Bytes;
use serde::Serialize;
use strum::Display;

use super::{LineBytes, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Work {
    /// An autograd node that the line made is running.
    Backward,
    /// A checkpoint is running the line again.
    Recomputed,
    /// The forward code that torch.compile made of the line is running.
    Compiled,
}

/// A part of backward's own blocks. The line is the one that made the node.
#[derive(Debug, Serialize)]
pub struct BackwardBytes {
    pub file: Option<Arc<str>>,
    pub line: Option<i32>,
    pub node: Option<Arc<str>>,
    pub module: String,
    /// The parameter whose gradient `AccumulateGrad` made. No line makes that node.
    pub parameter: Option<String>,
    /// A checkpoint made these again, for the node.
    pub recomputed: bool,
    pub bytes: Bytes,
}

/// A row of a table of lines.
#[derive(Debug, Serialize)]
pub struct ShownLine {
    #[serde(flatten)]
    pub place: Place,
    pub work: Option<Work>,
    pub bytes: Bytes,
}

impl ShownLine {
    /// The rows, each replaced by its parts if it has any. The largest come first.
    pub fn of(rows: &[LineBytes]) -> Vec<Self> {
        let mut sums = BTreeMap::<_, Bytes>::new();
        for row in rows {
            let whole = row.parts.is_empty().then_some((&row.place, None, row.bytes));
            let parts = row.parts.iter().map(|(place, work, bytes)| (place, *work, *bytes));
            for (place, work, bytes) in parts.chain(whole) {
                *sums.entry((place, work)).or_default() += bytes;
            }
        }
        let mut shown: Vec<_> =
            sums.into_iter().map(|((place, work), bytes)| Self { place: place.clone(), work, bytes }).collect();
        shown.sort_by_key(|row| std::cmp::Reverse(row.bytes));
        shown
    }
}
