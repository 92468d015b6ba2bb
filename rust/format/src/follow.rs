//! Follows a running rank's journal, and reads each of its bytes at most once.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::journal::{FRAME_HEAD_BYTES, HEADER_BYTES, MAX_FRAME_BYTES, take_field};
use crate::names::{FileName, PartId};
use crate::reader::visit_rows;
use crate::{Table, catch_panic, limits};

/// A journal's first frames say who records, and on which devices.
const FIRST_FRAMES: usize = 8;
/// After those, frames that begin further than this from the end are history, and are passed over.
const RECENT_BYTES: u64 = 1 << 20;

/// One flush of a rank.
pub struct Flush(Vec<u8>);

impl Flush {
    fn streams(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || take_field(&mut rest).zip(take_field(&mut rest)))
    }

    pub fn has(&self, table: &str) -> bool {
        self.streams().any(|(name, _)| name == table.as_bytes())
    }

    /// Rows that cannot be decoded are left out. `merge` names a damaged file.
    pub fn rows<T: Table>(&self) -> Vec<T> {
        let mut rows = Vec::new();
        for (_, stream) in self.streams().filter(|(name, _)| *name == T::NAME.as_bytes()) {
            let _ = catch_panic(|| {
                let batch = limits::decode_stream(stream).ok()?;
                visit_rows(Path::new(""), &batch, |row: Cow<'_, T>| rows.push(row.into_owned())).ok()
            });
        }
        rows
    }
}

struct Tail {
    /// It stays readable when sealing deletes it.
    file: File,
    offset: u64,
    frames: usize,
}

impl Tail {
    /// `None` at a frame that is not whole yet, or is damaged.
    fn next(&mut self) -> Option<Flush> {
        let size = self.file.metadata().ok()?.len();
        loop {
            let mut head = [[0; 4]; 2];
            self.file.seek(SeekFrom::Start(self.offset)).ok()?;
            self.file.read_exact(head.as_flattened_mut()).ok()?;
            let [length, checksum] = head.map(u32::from_le_bytes);
            let end = self.offset + FRAME_HEAD_BYTES + u64::from(length);
            if length == 0 || length > MAX_FRAME_BYTES || end > size {
                return None;
            }
            if self.frames >= FIRST_FRAMES && end + RECENT_BYTES < size {
                self.offset = end;
                continue;
            }
            let mut payload = vec![0; length as usize];
            self.file.read_exact(&mut payload).ok().filter(|()| crc32fast::hash(&payload) == checksum)?;
            (self.offset, self.frames) = (end, self.frames + 1);
            return Some(Flush(payload));
        }
    }
}

/// What a rank has written since it was last asked.
pub enum News {
    /// What follows is of this segment. If it is `sealed`, or began in an earlier file, its rows up to here are
    /// not among the flushes.
    Segment {
        number: i32,
        sealed: bool,
    },
    Flush(Flush),
}

#[derive(Default)]
pub struct Follower {
    folder: PathBuf,
    part: Option<PartId>,
    tail: Option<Tail>,
}

impl Follower {
    pub fn new(rank_folder: PathBuf) -> Self {
        Self { folder: rank_folder, part: None, tail: None }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn poll(&mut self) -> Vec<News> {
        let mut news = self.flushes();
        // Listing the folder costs more than reading, and a new journal only begins where this one has ended.
        if let Some(newest) =
            news.is_empty().then(|| self.newest()).flatten().filter(|id| Some(*id) > self.part)
        {
            let file = File::open(self.folder.join(newest.journal_name())).ok();
            if self.part.is_none_or(|part| part.segment != newest.segment) || file.is_none() {
                news.push(News::Segment {
                    number: newest.segment,
                    sealed: file.is_none() || newest.part > 0,
                });
            }
            self.part = Some(newest);
            self.tail = file.map(|file| Tail { file, offset: HEADER_BYTES, frames: 0 });
            news.extend(self.flushes());
        }
        news
    }

    fn flushes(&mut self) -> Vec<News> {
        std::iter::from_fn(|| self.tail.as_mut()?.next()).map(News::Flush).collect()
    }

    fn newest(&self) -> Option<PartId> {
        let files = fs::read_dir(&self.folder).ok()?.flatten();
        let regular = files.filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
        regular.filter_map(|file| FileName::parse(&file.path())).map(|name| name.id).max()
    }
}
