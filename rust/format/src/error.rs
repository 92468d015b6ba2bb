//! The ways a recording's files can be bad or unwritable.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// What went wrong, before it is known with which file.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A problem with one file or folder of a recording.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused to read or write.
    #[error("{path}: {source}")]
    Io { path: PathBuf, source: io::Error },

    /// The file has one of our names but another program's content.
    #[error("{path} was not written by lightning-memprof and was skipped")]
    Foreign { path: PathBuf },

    /// A later release wrote the file.
    #[error(
        "{path} has format version {found} and this release reads up to {}: upgrade lightning-memprof",
        crate::VERSION
    )]
    Newer { path: PathBuf, found: u32 },

    /// The file is truncated or corrupt. What came before the damage has been read.
    #[error("{path} is damaged ({detail}); the rest of it was skipped")]
    Damaged { path: PathBuf, detail: String },

    /// Other files of the recording show that this one existed.
    #[error("{path} is missing; copy it back if you still have it")]
    Missing { path: PathBuf },

    /// Rows could not be turned into a table. This is a fault of ours.
    #[error("could not encode the {table} table: {detail}")]
    Encode { table: String, detail: String },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn damaged(path: &Path, detail: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), detail: detail.to_string() }
    }

    pub(crate) fn encode(table: &str, detail: impl Display) -> Self {
        Self::Encode { table: table.to_owned(), detail: detail.to_string() }
    }

    pub(crate) fn check_version(path: &Path, found: u32) -> Result<(), Self> {
        match found {
            0 => Err(Self::Foreign { path: path.to_owned() }),
            1..=crate::VERSION => Ok(()),
            _ => Err(Self::Newer { path: path.to_owned(), found }),
        }
    }
}
