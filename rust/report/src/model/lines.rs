//! Bytes by line: the rows that the report has, and those that its tables show.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use memprof_format::Bytes;
use serde::Serialize;

use super::{Place, StackLine, Work};

#[derive(Clone, Debug, Serialize)]
pub struct LineBytes {
    #[serde(flatten)]
    pub place: Place,
    pub bytes: Bytes,
    /// What is shown in this row's place, if anything. The sizes sum to `bytes`.
    #[serde(skip)]
    pub parts: Vec<ShownLine>,
    #[serde(skip)]
    pub caller: Option<OwnCaller>,
}

impl LineBytes {
    pub fn new(place: Place, bytes: Bytes) -> Self {
        Self { place, bytes, parts: Vec::new(), caller: None }
    }
}

/// The user's own line that led to the most of a library line's bytes.
#[derive(Clone, Debug)]
pub struct OwnCaller {
    pub line: StackLine,
    /// It led to all of them.
    pub alone: bool,
}

/// Adds up the rows of each place, drops those that come to nothing, and puts the largest first.
pub(crate) fn sum_by_line(rows: impl IntoIterator<Item = (Place, Bytes)>) -> Vec<LineBytes> {
    let mut sums = BTreeMap::<Place, Bytes>::new();
    for (place, bytes) in rows {
        *sums.entry(place).or_default() += bytes;
    }
    let sums = sums.into_iter().filter(|(_, bytes)| *bytes != Bytes::ZERO);
    let mut rows: Vec<_> = sums.map(|(place, bytes)| LineBytes::new(place, bytes)).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.bytes));
    rows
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
