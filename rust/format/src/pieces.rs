//! A journal's bytes, from one file or from the pieces in which it was uploaded.
//!
//! An object store cannot append, so a remote journal is a set of byte ranges, which may overlap. A
//! whole journal is the piece that starts at 0, so of two copies the longer one is read.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::Error;

/// A file that holds a journal's bytes from `start` on.
pub struct Piece {
    pub start: u64,
    pub path: PathBuf,
}

struct Open {
    start: u64,
    end: u64,
    path: PathBuf,
    /// `None` if it is opened for each read.
    file: Option<File>,
}

/// Keeps its files open until it is [released](Self::release), so that sealing cannot pull them away.
pub struct Joined {
    /// The first piece's.
    pub path: PathBuf,
    /// Whether some pieces lie beyond a lost one.
    pub has_gap: bool,
    files: Vec<Open>,
}

impl Joined {
    pub fn open(pieces: &[Piece]) -> Result<Self, Error> {
        let mut ranges = Vec::new();
        for piece in pieces {
            let length = piece.path.metadata().map_err(Error::io(&piece.path))?.len();
            ranges.push((piece.start, piece.start.saturating_add(length), piece.path.as_path()));
        }
        ranges.sort_by_key(|(start, end, _)| (*start, std::cmp::Reverse(*end)));
        let path = ranges.first().map_or(Path::new(""), |(.., path)| path).to_owned();
        let mut joined = Self { path, has_gap: false, files: Vec::new() };
        for (start, end, path) in ranges {
            if start > joined.length() {
                joined.has_gap = true;
            } else if end > joined.length() {
                let file = Some(File::open(path).map_err(Error::io(path))?);
                joined.files.push(Open { start, end, path: path.to_owned(), file });
            }
        }
        Ok(joined)
    }

    /// Gives up the descriptors.
    pub fn release(&mut self) {
        self.files.iter_mut().for_each(|piece| piece.file = None);
    }

    pub fn length(&self) -> u64 {
        self.files.last().map_or(0, |last| last.end)
    }

    /// Fewer than `length` bytes only where the journal ends.
    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>, Error> {
        let end = offset.saturating_add(length).min(self.length());
        let mut bytes = Vec::with_capacity(usize::try_from(end.saturating_sub(offset)).unwrap_or(0));
        for piece in &self.files {
            let at = offset + bytes.len() as u64;
            if (piece.start..piece.end.min(end)).contains(&at) {
                let mut file = match &piece.file {
                    Some(file) => file,
                    None => &File::open(&piece.path).map_err(Error::io(&piece.path))?,
                };
                file.seek(SeekFrom::Start(at - piece.start))
                    .and_then(|_| file.take(piece.end.min(end) - at).read_to_end(&mut bytes))
                    .map_err(Error::io(&self.path))?;
            }
        }
        Ok(bytes)
    }
}
