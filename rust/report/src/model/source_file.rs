//! A file of the job's code, with whose it is and what people call it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use memprof_format::tables::FileRow;
use serde::{Serialize, Serializer};

/// It is compared, and written to JSON, as its path alone.
#[derive(Clone)]
pub struct SourceFile(Arc<FileRow>);

impl SourceFile {
    /// Whether it is the user's own code, and not a library's.
    pub fn is_own(&self) -> bool {
        self.0.own
    }

    /// An installed file's path from its package, or a notebook cell's number.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }
}

impl From<FileRow> for SourceFile {
    fn from(row: FileRow) -> Self {
        Self(Arc::new(row))
    }
}

/// For a file that the recording does not describe, only the path can show that it is installed.
impl From<&str> for SourceFile {
    fn from(path: &str) -> Self {
        let folders = ["site-packages/", "dist-packages/"];
        let name = folders.iter().find_map(|folder| Some(path.rsplit_once(folder)?.1.to_owned()));
        FileRow { file: path.to_owned(), own: name.is_none(), name }.into()
    }
}

impl Deref for SourceFile {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0.file
    }
}

impl Borrow<str> for SourceFile {
    fn borrow(&self) -> &str {
        self
    }
}

impl PartialEq for SourceFile {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for SourceFile {}

impl PartialOrd for SourceFile {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for SourceFile {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { (**self).cmp(other) }
    }
}

impl Hash for SourceFile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for SourceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

impl fmt::Display for SourceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl Serialize for SourceFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}
