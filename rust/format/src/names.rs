//! The names of a recording's folders and files.

use std::path::Path;

use crate::Rank;

/// One journal, or the Parquet files that it was sealed into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartId {
    pub segment: i32,
    pub part: i32,
}

/// A file of ours: a table's Parquet file, or the journal if `table` is `None`.
#[derive(Debug, PartialEq)]
pub struct FileName {
    pub table: Option<String>,
    pub id: PartId,
    /// Where in its journal an uploaded piece begins. It is 0 for any other file.
    pub start: u64,
}

impl PartId {
    pub fn journal_name(self) -> String {
        format!("journal-{:03}-{:05}.log", self.segment, self.part)
    }

    pub fn parquet_name(self, table: &str) -> String {
        format!("{table}-{:03}-{:05}.parquet", self.segment, self.part)
    }
}

impl FileName {
    pub fn parse(path: &Path) -> Option<Self> {
        let (stem, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
        let (word, segment, part, start) = match stem.split('-').collect::<Vec<_>>()[..] {
            [word, segment, part] => (word, segment, part, 0),
            [word @ "journal", segment, part, start, end] if end.parse::<u64>().is_ok() => {
                (word, segment, part, start.parse().ok()?)
            }
            _ => return None,
        };
        let id = PartId { segment: segment.parse().ok()?, part: part.parse().ok()? };
        match (word, extension) {
            ("journal", "log") => Some(Self { table: None, id, start }),
            (_, "parquet") if !word.starts_with('.') => {
                Some(Self { table: Some(word.to_owned()), id, start })
            }
            _ => None,
        }
    }
}

pub fn rank_folder(rank: Rank) -> String {
    format!("rank={rank}")
}

/// Also as a download or a second copy names it: `rank%3D1`, `rank=1 (2)`, `rank=1 copy`.
pub fn parse_rank_folder(path: &Path) -> Option<Rank> {
    let name = path.file_name()?.to_str()?;
    let number = name.strip_prefix("rank=").or_else(|| name.strip_prefix("rank%3D"))?;
    let rank = number.split([' ', '(']).next()?.parse().ok()?;
    (rank >= 0).then_some(Rank(rank))
}
