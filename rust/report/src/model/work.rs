//! Work that is done for a line while the line itself is not running.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use memprof_format::Bytes;
use serde::Serialize;
use strum::Display;

use super::{LineBytes, OwnCaller, Place, SourceFile};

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
    pub file: Option<SourceFile>,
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
#[derive(Clone, Debug, Serialize)]
pub struct ShownLine {
    #[serde(flatten)]
    pub place: Place,
    pub work: Option<Work>,
    pub bytes: Bytes,
    #[serde(skip)]
    pub caller: Option<OwnCaller>,
}

impl ShownLine {
    /// The rows, each replaced by its parts if it has any. The largest come first.
    pub fn of(rows: &[LineBytes]) -> Vec<Self> {
        let mut sums = BTreeMap::<_, Self>::new();
        for LineBytes { place, bytes, caller, parts } in rows.iter().cloned() {
            let whole = parts.is_empty().then_some(Self { place, work: None, bytes, caller });
            for part in parts.into_iter().chain(whole) {
                match sums.entry((part.place.clone(), part.work)) {
                    Entry::Vacant(new) => drop(new.insert(part)),
                    Entry::Occupied(known) => known.into_mut().absorb(part),
                }
            }
        }
        let mut shown: Vec<_> = sums.into_values().collect();
        shown.sort_by_key(|row| std::cmp::Reverse(row.bytes));
        shown
    }

    /// Two compiled regions can have one source line, and two calls of backward one forward line.
    fn absorb(&mut self, other: Self) {
        self.bytes += other.bytes;
        let both = self.caller.take().zip(other.caller).filter(|(ours, theirs)| ours.line == theirs.line);
        self.caller = both.map(|(ours, theirs)| OwnCaller { alone: ours.alone && theirs.alone, ..ours });
    }
}
