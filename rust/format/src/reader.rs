//! Reads one rank's tables from its Parquet files and journals, without changing any of them.
//!
//! A bad file never stops a read: it becomes a warning, and the other files are read. Rows are
//! streamed, so memory does not grow with the length of the run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::journal::JournalReader;
use crate::names::{FileName, PartId};
use crate::seal::{TABLES_KEY, VERSION_KEY};
use crate::tables::SegmentRow;
use crate::{Error, Table};

const BATCH_ROWS: usize = 8192;

/// The segments that one rank wrote.
pub struct RankReader {
    pub segments: Vec<SegmentReader>,
    /// Folders that could not be listed.
    pub warnings: Vec<Error>,
}

/// The files of one segment.
pub struct SegmentReader {
    pub number: i32,
    parts: BTreeMap<i32, Part>,
    warnings: RefCell<Vec<Error>>,
}

#[derive(Default)]
struct Part {
    parquet: BTreeMap<String, PathBuf>,
    journal: Option<JournalReader>,
}

impl RankReader {
    /// Opens a rank's folders. Where several hold a file of the same name, the first one counts.
    pub fn open(folders: &[PathBuf]) -> Self {
        let mut reader = Self::list(folders, usize::MAX);
        reader.segments.iter_mut().for_each(|segment| segment.check_complete(&folders[0]));
        reader
    }

    /// Reads only who recorded each segment, which is quick however long the journals are.
    pub(crate) fn identities(folder: &Path) -> Vec<SegmentRow> {
        let reader = Self::list(&[folder.to_owned()], 1);
        reader.segments.iter().flat_map(SegmentReader::rows).collect()
    }

    fn list(folders: &[PathBuf], max_frames: usize) -> Self {
        // A journal that vanishes between listing and opening has just been sealed: look again.
        let vanished =
            |error: &Error| matches!(error, Error::Io { source, .. } if source.kind() == ErrorKind::NotFound);
        let reader = Self::list_once(folders, max_frames);
        if reader.segments.iter().any(|segment| segment.warnings.borrow().iter().any(vanished)) {
            return Self::list_once(folders, max_frames);
        }
        reader
    }

    fn list_once(folders: &[PathBuf], max_frames: usize) -> Self {
        let mut segments = BTreeMap::new();
        let mut warnings = Vec::new();
        for folder in folders {
            let files = fs::read_dir(folder).map_err(|error| warnings.push(Error::io(folder)(error)));
            for path in files.into_iter().flatten().flatten().map(|file| file.path()) {
                // Opening anything but a regular file could block forever.
                let special = path.metadata().is_ok_and(|metadata| !metadata.is_file());
                if let Some(name) = FileName::parse(&path).filter(|_| !special) {
                    let number = name.id.segment;
                    let new =
                        || SegmentReader { number, parts: BTreeMap::new(), warnings: RefCell::default() };
                    segments.entry(number).or_insert_with(new).add(path, name, max_frames);
                }
            }
        }
        Self { segments: segments.into_values().collect(), warnings }
    }

    /// Every problem met so far.
    pub fn into_warnings(self) -> Vec<Error> {
        let of_segments = self.segments.into_iter().flat_map(|segment| segment.warnings.into_inner());
        self.warnings.into_iter().chain(of_segments).collect()
    }
}

impl SegmentReader {
    fn add(&mut self, path: PathBuf, name: FileName, max_frames: usize) {
        let part = self.parts.entry(name.id.part).or_default();
        if let Some(table) = name.table {
            part.parquet.entry(table).or_insert(path);
        } else if part.journal.is_none() {
            match JournalReader::open(&path, max_frames) {
                Ok(mut journal) => {
                    self.warnings.get_mut().extend(journal.damage.take());
                    part.journal = Some(journal);
                }
                Err(error) => self.warnings.get_mut().push(error),
            }
        }
    }

    /// Sets aside the files that do not open, and warns of those that the others show to be lost.
    fn check_complete(&mut self, folder: &Path) {
        let warnings = self.warnings.get_mut();
        let mut expected = 0;
        for (&number, part) in &mut self.parts {
            let missing = |part, table: &str| Error::Missing {
                path: folder.join(PartId { segment: self.number, part }.parquet_name(table)),
            };
            if number > expected {
                warnings.push(missing(expected, "*"));
            }
            expected = number.saturating_add(1);
            let present: Vec<_> = part.parquet.keys().cloned().collect();
            let mut listed = String::new();
            part.parquet.retain(|_, path| {
                let opened = guarded(path, || open_parquet(path));
                opened.map(|(_, tables)| listed = tables).map_err(|error| warnings.push(error)).is_ok()
            });
            if part.journal.is_none() {
                let lost =
                    listed.split_terminator(',').filter(|table| !present.iter().any(|name| name == table));
                warnings.extend(lost.map(|table| missing(number, table)));
            }
        }
    }

    /// Calls `visit` with each row of a table, in the order of writing.
    pub fn scan<T: Table>(&self, mut visit: impl FnMut(T)) {
        self.scan_batches(T::NAME, |path, batch| visit_rows(path, batch, &mut visit));
    }

    /// Calls `visit` with each batch of a table, and the file that it is from.
    pub(crate) fn scan_batches(
        &self,
        table: &str,
        mut visit: impl FnMut(&Path, &RecordBatch) -> Result<(), Error>,
    ) {
        for part in self.parts.values() {
            let scanned = match (part.parquet.get(table), &part.journal) {
                (Some(path), _) => guarded(path, || scan_parquet(path, &mut visit)),
                (None, Some(journal)) => guarded(&journal.path, || {
                    journal.batches(table).try_for_each(|batch| visit(&journal.path, &batch?))
                }),
                (None, None) => Ok(()),
            };
            self.warnings.borrow_mut().extend(scanned.err());
        }
    }

    /// All rows of a table that does not grow with the number of steps.
    pub fn rows<T: Table>(&self) -> Vec<T> {
        let mut rows = Vec::new();
        self.scan(|row| rows.push(row));
        rows
    }

    /// For tables in which a later row replaces an earlier one: the last of each key, by key.
    pub fn last_of_each<T: Table, K: Ord>(&self, key: impl Fn(&T) -> K) -> Vec<T> {
        let mut last = BTreeMap::new();
        self.scan(|row| drop(last.insert(key(&row), row)));
        last.into_values().collect()
    }

    pub fn last<T: Table>(&self) -> Option<T> {
        let mut last = None;
        self.scan(|row| last = Some(row));
        last
    }
}

/// The Arrow and Parquet decoders panic on some corrupt input.
fn guarded<R>(path: &Path, read: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(Error::damaged(path, "it cannot be decoded")))
}

/// Returns the file's reader, and the list of its part's tables.
fn open_parquet(path: &Path) -> Result<(ParquetRecordBatchReaderBuilder<File>, String), Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    let builder =
        ParquetRecordBatchReaderBuilder::try_new(file).map_err(|error| Error::damaged(path, error))?;
    let metadata = builder.metadata().file_metadata().key_value_metadata();
    let value = |key| metadata?.iter().find(|pair| pair.key == key)?.value.clone();
    let version = value(VERSION_KEY).and_then(|version| version.parse().ok());
    Error::check_version(path, version.unwrap_or(0))?;
    let tables = value(TABLES_KEY).unwrap_or_default();
    Ok((builder, tables))
}

fn scan_parquet(
    path: &Path,
    visit: &mut impl FnMut(&Path, &RecordBatch) -> Result<(), Error>,
) -> Result<(), Error> {
    let (builder, _) = open_parquet(path)?;
    for batch in builder.with_batch_size(BATCH_ROWS).build().map_err(|error| Error::damaged(path, error))? {
        visit(path, &batch.map_err(|error| Error::damaged(path, error))?)?;
    }
    Ok(())
}

fn visit_rows<T: Table>(path: &Path, batch: &RecordBatch, visit: &mut impl FnMut(T)) -> Result<(), Error> {
    let rows =
        serde_arrow::Deserializer::from_record_batch(batch).map_err(|error| Error::damaged(path, error))?;
    for row in &rows {
        visit(T::deserialize(row).map_err(|error| Error::damaged(path, error))?);
    }
    Ok(())
}
