//! Reads one Parquet file, which is checked and has its footer parsed once however often it is scanned.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Schema};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::file::reader::ChunkReader;

use crate::constants::Constants;
use crate::error::Failure;
use crate::{Error, checksum, limits};

pub const VERSION_KEY: &str = "memprof.format_version";
/// Lists the tables of the part, so that a reader can tell a lost file from an empty table.
pub const TABLES_KEY: &str = "memprof.tables";
const BATCH_ROWS: usize = 4096;
/// Up to this size, starting a decoder takes longer than the rows do, so the file is kept decoded.
const TINY_BYTES: usize = 16 << 10;
/// Unless it is so repetitive that it has more rows than this.
const TINY_ROWS: i64 = 4096;
/// Up to this size a file is read whole, which is quicker than page by page.
const SMALL_BYTES: u64 = 128 << 10;

/// The part of a table that a scan needs. It may be shown more.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// Every row. The text columns of these names may come as dictionaries.
    All(&'a [&'a str]),
    Columns(&'a [&'a str]),
    /// The last row group in which these columns pass the test.
    LastGroup(&'a [&'a str], &'a dyn Fn(&Path, &RecordBatch) -> Result<bool, Error>),
}

pub struct Sealed {
    pub path: PathBuf,
    footer: ArrowReaderMetadata,
    tiny: Option<Arc<Tiny>>,
}

struct Tiny {
    bytes: Bytes,
    footer: ArrowReaderMetadata,
    batches: OnceLock<Vec<RecordBatch>>,
}

/// The latest tiny file of each name. Ranks run the same code, so many of their files are equal byte for
/// byte, and those are checked and decoded once.
#[derive(Clone, Default)]
pub struct FileCache(Arc<Mutex<HashMap<OsString, Arc<Tiny>>>>);

impl Sealed {
    pub fn open(path: &Path, cache: &FileCache) -> Result<Self, Error> {
        match contents(path)? {
            Contents::Small(bytes) if bytes.len() <= TINY_BYTES => Self::load_tiny(path, bytes, cache),
            Contents::Small(file) => Self::load(path, &file),
            Contents::Large(file) => Self::load(path, &file),
        }
    }

    fn load_tiny(path: &Path, bytes: Bytes, cache: &FileCache) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default();
        let files = || cache.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(equal) = files().get(name).filter(|known| known.bytes == bytes) {
            return Ok(Self {
                path: path.to_owned(),
                footer: equal.footer.clone(),
                tiny: Some(equal.clone()),
            });
        }
        let mut sealed = Self::load(path, &bytes)?;
        if sealed.footer.metadata().file_metadata().num_rows() <= TINY_ROWS {
            let tiny = Arc::new(Tiny { bytes, footer: sealed.footer.clone(), batches: OnceLock::new() });
            files().insert(name.to_owned(), tiny.clone());
            sealed.tiny = Some(tiny);
        }
        Ok(sealed)
    }

    /// Whether the file ends as a Parquet file does. Nothing else of it is read.
    pub fn has_its_end(path: &Path) -> bool {
        let mut end = [0; 4];
        let read = |mut file: File| file.seek(SeekFrom::End(-4)).and_then(|_| file.read_exact(&mut end));
        File::open(path).and_then(read).is_ok() && &end == b"PAR1"
    }

    fn load(path: &Path, file: &impl ChunkReader) -> Result<Self, Error> {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let footer = ArrowReaderMetadata::load(file, options).map_err(|error| Error::damaged(path, error))?;
        let sealed = Self { path: path.to_owned(), footer, tiny: None };
        let version = sealed.value(VERSION_KEY).and_then(|version| version.parse().ok());
        Error::check_version(path, version.unwrap_or(0))?;
        sealed.check(file).map_err(|error| Error::damaged(path, error))?;
        Ok(sealed)
    }

    fn check(&self, file: &impl ChunkReader) -> Result<(), Failure> {
        limits::check_columns(self.footer.schema().fields())?;
        limits::check_footer(self.footer.metadata())?;
        self.own_value(checksum::KEY).map_or(Ok(()), |value| checksum::verify(file, value))
    }

    /// A value that describes the rows. A tool that rewrites a file copies it, whatever it does to them.
    pub fn own_value(&self, key: &str) -> Option<&str> {
        let writer = self.footer.metadata().file_metadata().created_by();
        self.value(key).filter(|_| writer.is_none_or(|writer| writer.starts_with("parquet-rs")))
    }

    fn value(&self, key: &str) -> Option<&str> {
        let pairs = self.footer.metadata().file_metadata().key_value_metadata()?;
        pairs.iter().find(|pair| pair.key == key)?.value.as_deref()
    }

    /// All the tables that were sealed from the same journal.
    pub fn tables_of_part(&self) -> impl Iterator<Item = &str> {
        self.value(TABLES_KEY).unwrap_or_default().split_terminator(',')
    }

    /// The footer, such that the text columns among `names` are read as dictionaries.
    fn with_dictionaries(&self, names: &[&str]) -> Option<ArrowReaderMetadata> {
        names.first()?;
        let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        let fields = self.footer.schema().fields().iter().map(|field| {
            let wanted = field.data_type() == &DataType::Utf8 && names.contains(&field.name().as_str());
            field
                .as_ref()
                .clone()
                .with_data_type(if wanted { &dictionary } else { field.data_type() }.clone())
        });
        let options = ArrowReaderOptions::new().with_schema(Schema::new(fields.collect::<Vec<_>>()).into());
        ArrowReaderMetadata::try_new(self.footer.metadata().clone(), options).ok()
    }

    pub fn scan(
        &self,
        selection: Selection<'_>,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(tiny) = self.tiny.as_ref().filter(|_| matches!(selection, Selection::All(_))) else {
            return self.decode(&contents(&self.path)?, selection, &mut visit);
        };
        if tiny.batches.get().is_none() {
            let mut batches = Vec::new();
            self.decode(&Contents::Small(tiny.bytes.clone()), Selection::All(&[]), &mut |batch| {
                batches.push(batch.clone());
                Ok(())
            })?;
            let _ = tiny.batches.set(batches);
        }
        tiny.batches.get().into_iter().flatten().try_for_each(visit)
    }

    fn decode(
        &self,
        contents: &Contents,
        selection: Selection<'_>,
        visit: &mut dyn FnMut(&RecordBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let footer = self.footer.clone();
        let named =
            |names: &[&str]| ProjectionMask::columns(self.footer.parquet_schema(), names.iter().copied());
        match selection {
            Selection::All(dictionaries) => {
                let footer = self.with_dictionaries(dictionaries).unwrap_or(footer);
                let constants = Constants::of(&footer);
                self.read(contents, footer, constants.others.clone(), None, |batch| {
                    visit(&constants.fill_in(batch).map_err(|error| Error::damaged(&self.path, error))?)
                })
            }
            Selection::Columns(names) => self.read(contents, footer, named(names), None, visit),
            Selection::LastGroup(names, is_wanted) => {
                for group in (0..footer.metadata().num_row_groups()).rev() {
                    let mut wanted = false;
                    self.read(contents, footer.clone(), named(names), Some(group), |batch| {
                        wanted |= is_wanted(&self.path, batch)?;
                        Ok(())
                    })?;
                    if wanted {
                        return self.read(contents, footer, ProjectionMask::all(), Some(group), visit);
                    }
                }
                Ok(())
            }
        }
    }

    /// `None` reads all row groups.
    fn read(
        &self,
        contents: &Contents,
        footer: ArrowReaderMetadata,
        columns: ProjectionMask,
        group: Option<usize>,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let batches = match contents {
            Contents::Small(file) => batches(file.clone(), footer, columns, group),
            Contents::Large(file) => {
                batches(file.try_clone().map_err(Error::io(&self.path))?, footer, columns, group)
            }
        };
        for batch in batches.map_err(|error| Error::damaged(&self.path, error))? {
            visit(&batch.map_err(|error| Error::damaged(&self.path, error))?)?;
        }
        Ok(())
    }
}

fn batches(
    file: impl ChunkReader + 'static,
    footer: ArrowReaderMetadata,
    columns: ProjectionMask,
    group: Option<usize>,
) -> parquet::errors::Result<ParquetRecordBatchReader> {
    let mut builder =
        ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer).with_projection(columns);
    if let Some(group) = group {
        builder = builder.with_row_groups(vec![group]);
    }
    builder.with_batch_size(BATCH_ROWS).build()
}

enum Contents {
    Small(Bytes),
    Large(File),
}

fn contents(path: &Path) -> Result<Contents, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    let size = file.metadata().map_err(Error::io(path))?.len();
    limits::check_file_size(size).map_err(|error| Error::damaged(path, error))?;
    if size > SMALL_BYTES {
        return Ok(Contents::Large(file));
    }
    let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or_default());
    file.take(size).read_to_end(&mut bytes).map_err(Error::io(path))?;
    Ok(Contents::Small(bytes.into()))
}
