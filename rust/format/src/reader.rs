//! Reads one rank's tables from its Parquet files and journals, without changing any of them.
//!
//! A bad file never stops a read: it becomes a warning, and the other files are read. Rows are
//! streamed, so memory does not grow with the length of the run.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;

use crate::journal::JournalReader;
use crate::names::{FileName, PartId};
use crate::phase_totals::{self, PhaseTotal, PhaseTotals};
use crate::pieces::Piece;
use crate::sealed::{FileCache, Sealed, Selection};
use crate::tables::{self, PhaseRow, SegmentRow};
use crate::{Error, Table, catch_panic};

/// A rank can have thousands of journals, and only its latest can still be running and get sealed. The
/// journals of this many segments are held open against that.
const MAY_BE_RUNNING: usize = 8;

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
    parquet: BTreeMap<String, ParquetFile>,
    pieces: Vec<Piece>,
    journal: Option<JournalReader>,
}

struct ParquetFile {
    path: PathBuf,
    cache: FileCache,
    opened: OnceCell<Option<Sealed>>,
}

impl ParquetFile {
    /// `None` for a bad file, of which the first call warns.
    fn open(&self, warnings: &RefCell<Vec<Error>>) -> Option<&Sealed> {
        let open = || guarded(&self.path, || Sealed::open(&self.path, &self.cache));
        self.opened.get_or_init(|| open().map_err(|error| warnings.borrow_mut().push(error)).ok()).as_ref()
    }
}

impl RankReader {
    /// Opens a rank's folders. Where several hold a file of the same name, the first Parquet file
    /// counts, and the longest journal.
    pub fn open(folders: &[PathBuf]) -> Self {
        Self::open_cached(folders, &FileCache::default())
    }

    /// As [`Self::open`], for one of many ranks.
    pub fn open_cached(folders: &[PathBuf], cache: &FileCache) -> Self {
        let reader = Self::list(folders, usize::MAX, cache);
        reader.segments.iter().for_each(|segment| segment.check_complete(&folders[0]));
        reader
    }

    /// Reads only who recorded each segment, which is quick however long the journals are.
    pub(crate) fn identities(folder: &Path) -> (Vec<SegmentRow>, Vec<Error>) {
        let reader = Self::list(&[folder.to_owned()], 1, &FileCache::default());
        (reader.segments.iter().filter_map(SegmentReader::last).collect(), reader.into_warnings())
    }

    fn list(folders: &[PathBuf], max_frames: usize, cache: &FileCache) -> Self {
        // A journal that vanishes between listing and opening has just been sealed: look again.
        let vanished =
            |error: &Error| matches!(error, Error::Io { source, .. } if source.kind() == ErrorKind::NotFound);
        let reader = Self::list_once(folders, max_frames, cache);
        if reader.segments.iter().any(|segment| segment.warnings.borrow().iter().any(vanished)) {
            return Self::list_once(folders, max_frames, cache);
        }
        reader
    }

    fn list_once(folders: &[PathBuf], max_frames: usize, cache: &FileCache) -> Self {
        let mut segments = BTreeMap::<_, SegmentReader>::new();
        let mut warnings = Vec::new();
        for folder in folders {
            let files = fs::read_dir(folder).map_err(|error| warnings.push(Error::io(folder)(error)));
            for file in files.into_iter().flatten().flatten().filter(|file| !is_special(file)) {
                let path = file.path();
                if let Some(name) = FileName::parse(&path) {
                    let number = name.id.segment;
                    segments
                        .entry(number)
                        .or_insert_with(|| SegmentReader::empty(number))
                        .add(path, name, cache);
                }
            }
        }
        for (age, segment) in segments.values_mut().rev().enumerate() {
            segment.open_journals(max_frames);
            if age >= MAY_BE_RUNNING {
                segment
                    .parts
                    .values_mut()
                    .flat_map(|part| &mut part.journal)
                    .for_each(JournalReader::release);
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
    /// Opens one segment of a local rank's folder by its files' names, however many others there are.
    pub fn open(folder: &Path, number: i32) -> Self {
        let (mut segment, cache) = (Self::empty(number), FileCache::default());
        for id in (0..).map(|part| PartId { segment: number, part }) {
            // The journal goes last when a part is sealed, so its Parquet files are looked for after it.
            let names = std::iter::once(id.journal_name())
                .chain(tables::ALL.iter().map(|table| id.parquet_name(table.name)));
            for path in names.map(|name| folder.join(name)).filter(|path| path.is_file()) {
                if let Some(name) = FileName::parse(&path) {
                    segment.add(path, name, &cache);
                }
            }
            if !segment.parts.contains_key(&id.part) {
                break;
            }
        }
        segment.open_journals(usize::MAX);
        segment
    }

    fn empty(number: i32) -> Self {
        Self { number, parts: BTreeMap::new(), warnings: RefCell::default() }
    }

    fn add(&mut self, path: PathBuf, name: FileName, cache: &FileCache) {
        let part = self.parts.entry(name.id.part).or_default();
        match name.table {
            Some(table) => {
                part.parquet.entry(table).or_insert(ParquetFile {
                    path,
                    cache: cache.clone(),
                    opened: OnceCell::new(),
                });
            }
            None => part.pieces.push(Piece { start: name.start, path }),
        }
    }

    fn open_journals(&mut self, max_frames: usize) {
        for (&number, part) in self.parts.iter_mut().filter(|(_, part)| !part.pieces.is_empty()) {
            match JournalReader::open(&part.pieces, max_frames) {
                Ok(mut journal) => {
                    // A segment's first journal is made with a frame in it.
                    if number == 0 && journal.damage.is_none() && journal.tables().is_empty() {
                        journal.damage = Some(Error::damaged(&journal.path, "it ends before its first rows"));
                    }
                    self.warnings.get_mut().extend(journal.damage.take());
                    part.journal = Some(journal);
                }
                Err(error) => self.warnings.get_mut().push(error),
            }
        }
    }

    /// Warns of the files that do not open, and of those that the others show to be lost. Opening a file
    /// reads all of it, so a bulky one that is not cut short is left alone until its rows are asked for.
    fn check_complete(&self, folder: &Path) {
        let missing = |part, table: &str| {
            let path = folder.join(PartId { segment: self.number, part }.parquet_name(table));
            self.warnings.borrow_mut().push(Error::Missing { path });
        };
        let mut expected = 0;
        for (&number, part) in &self.parts {
            if number > expected {
                missing(expected, "*");
            }
            expected = number.saturating_add(1);
            let can_wait = |table, file: &ParquetFile| is_bulky(table) && Sealed::has_its_end(&file.path);
            for (_, file) in part.parquet.iter().filter(|(table, file)| !can_wait(table, file)) {
                file.open(&self.warnings);
            }
            let first = part.parquet.values().find_map(|file| file.open(&self.warnings));
            if let (Some(file), None) = (first, &part.journal) {
                let lost = file.tables_of_part().filter(|table| !part.parquet.contains_key(*table));
                lost.for_each(|table| missing(number, table));
            }
        }
    }

    /// Calls `visit` with each row of a table, in the order of writing.
    pub fn scan<T: Table>(&self, mut visit: impl FnMut(T)) {
        self.scan_batches(T::NAME, Selection::All(T::DICTIONARIES), |path, batch| {
            visit_rows(path, batch, |row: Cow<'_, T>| visit(row.into_owned()))
        });
    }

    /// As [`Self::scan`]. For the tables of samples, it spares each row the making of its lists.
    pub fn scan_borrowed<T: Table>(&self, mut visit: impl FnMut(&T)) {
        self.scan_batches(T::NAME, Selection::All(T::DICTIONARIES), |path, batch| {
            visit_rows(path, batch, |row: Cow<'_, T>| visit(&row))
        });
    }

    /// Calls `visit` with each batch of a table, and the file that it is from.
    pub(crate) fn scan_batches(
        &self,
        table: &str,
        selection: Selection<'_>,
        mut visit: impl FnMut(&Path, &RecordBatch) -> Result<(), Error>,
    ) {
        for part in self.parts.values() {
            self.scan_part(part, table, selection, &mut visit);
        }
    }

    fn scan_part(
        &self,
        part: &Part,
        table: &str,
        selection: Selection<'_>,
        visit: &mut dyn FnMut(&Path, &RecordBatch) -> Result<(), Error>,
    ) {
        let scanned = match (self.sealed(part, table), &part.journal) {
            (Some(file), _) => guarded(&file.path, || file.scan(selection, |batch| visit(&file.path, batch))),
            (None, Some(journal)) => guarded(&journal.path, || {
                journal.batches(table).try_for_each(|batch| visit(&journal.path, &batch?))
            }),
            (None, None) => Ok(()),
        };
        self.warnings.borrow_mut().extend(scanned.err());
    }

    fn sealed<'a>(&self, part: &'a Part, table: &str) -> Option<&'a Sealed> {
        part.parquet.get(table)?.open(&self.warnings)
    }

    /// The totals of each part, one part after another.
    pub fn phase_totals(&self) -> impl Iterator<Item = PhaseTotal> {
        let totals = self.parts.values().flat_map(|part| {
            let kept = self.sealed(part, PhaseRow::NAME).and_then(|file| file.own_value(phase_totals::KEY));
            kept.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| {
                let mut totals = PhaseTotals::default();
                let mut add = |path: &Path, batch: &RecordBatch| {
                    visit_rows(path, batch, |row: Cow<'_, PhaseRow>| totals.add(&row))
                };
                self.scan_part(part, PhaseRow::NAME, Selection::All(PhaseRow::DICTIONARIES), &mut add);
                totals.finish()
            })
        });
        totals.map(|total| PhaseTotal { segment: self.number, ..total })
    }

    /// All rows of a table that does not grow with the number of steps.
    pub fn rows<T: Table>(&self) -> Vec<T> {
        let mut rows = Vec::new();
        self.scan(|row| rows.push(row));
        rows
    }

    /// For tables in which a later row replaces an earlier one: the last of each key, by key.
    pub fn last_of_each<T: Table>(&self) -> Vec<T> {
        let mut last = BTreeMap::new();
        self.scan(|row: T| drop(last.insert(row.key(), row)));
        last.into_values().collect()
    }

    pub fn last<T: Table>(&self) -> Option<T> {
        let mut last = None;
        self.scan(|row| last = Some(row));
        last
    }
}

fn is_bulky(table: &str) -> bool {
    tables::ALL.iter().any(|entry| entry.bulky && entry.name == table)
}

/// Opening anything but a regular file could block forever.
fn is_special(file: &fs::DirEntry) -> bool {
    !file.file_type().is_ok_and(|kind| kind.is_file())
        && file.path().metadata().is_ok_and(|target| !target.is_file())
}

/// The Arrow and Parquet decoders panic on some corrupt input.
fn guarded<R>(path: &Path, read: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    catch_panic(read).unwrap_or_else(|_| Err(Error::damaged(path, "it cannot be decoded")))
}

pub fn visit_rows<T: Table>(
    path: &Path,
    batch: &RecordBatch,
    mut visit: impl FnMut(Cow<'_, T>),
) -> Result<(), Error> {
    if T::read_columns(batch, &mut visit).is_some() {
        return Ok(());
    }
    let rows =
        serde_arrow::Deserializer::from_record_batch(batch).map_err(|error| Error::damaged(path, error))?;
    for row in &rows {
        visit(Cow::Owned(T::deserialize(row).map_err(|error| Error::damaged(path, error))?));
    }
    Ok(())
}
