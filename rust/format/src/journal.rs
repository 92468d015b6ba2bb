//! The journal: an append-only file that is readable whenever its writer dies.
//!
//! It is a header and then frames of `length, CRC-32, payload`. One frame holds a whole flush, so
//! rows never refer to rows that were lost. The checksum matters: a crash can leave a zero-filled
//! tail, which Arrow would accept as rows of zeros.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, RecordBatch};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;
use arrow_schema::{DataType, Field, Schema};

use crate::pieces::{Joined, Piece};
use crate::{Error, Table, VERSION, limits};

const MAGIC: &[u8; 8] = b"MEMPROFJ";
pub const HEADER_BYTES: u64 = 12;
pub const FRAME_HEAD_BYTES: u64 = 8;
/// Bounds what a corrupt length can make a reader allocate.
pub const MAX_FRAME_BYTES: u32 = 256 << 20;
const MAX_TABLES_IN_FRAME: usize = 1024;

/// The rows of one flush.
#[derive(Default)]
pub struct Frame {
    tables: Vec<(&'static str, RecordBatch)>,
}

impl Frame {
    pub fn push<T: Table>(&mut self, rows: &[T]) -> Result<(), Error> {
        if !rows.is_empty() {
            let batch = serde_arrow::to_record_batch(&T::fields()?, &rows);
            self.tables.push((T::NAME, batch.map_err(|error| Error::encode(T::NAME, error))?));
        }
        Ok(())
    }

    fn encode(&self, segment: i32) -> Result<Vec<u8>, Error> {
        if self.tables.is_empty() {
            return Ok(Vec::new());
        }
        let mut payload = Vec::new();
        for (name, batch) in &self.tables {
            let stream = to_stream(batch, segment).map_err(|error| Error::encode(name, error))?;
            for field in [name.as_bytes(), &stream] {
                payload.extend(length_of(field, name)?.to_le_bytes());
                payload.extend(field);
            }
        }
        let head = [length_of(&payload, "journal")?, crc32fast::hash(&payload)].map(u32::to_le_bytes);
        Ok([head.as_flattened(), &payload].concat())
    }
}

fn length_of(bytes: &[u8], table: &str) -> Result<u32, Error> {
    let length = u32::try_from(bytes.len()).ok().filter(|length| *length <= MAX_FRAME_BYTES);
    length.ok_or_else(|| Error::encode(table, "one flush holds more than 256 MiB"))
}

/// An Arrow IPC stream of the batch, with the segment as its first column.
fn to_stream(batch: &RecordBatch, segment: i32) -> Result<Vec<u8>, ArrowError> {
    let mut fields = vec![Arc::new(Field::new("segment", DataType::Int32, false))];
    fields.extend(batch.schema().fields().iter().cloned());
    let mut columns: Vec<ArrayRef> = vec![Arc::new(Int32Array::from_value(segment, batch.num_rows()))];
    columns.extend(batch.columns().iter().cloned());
    let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
    writer.write(&batch)?;
    writer.into_inner()
}

/// Appends with plain writes and no buffer: the page cache outlives a SIGKILL, and a forked child
/// has nothing to write twice.
pub struct JournalWriter {
    file: File,
    pub path: PathBuf,
    pub length: u64,
}

impl JournalWriter {
    /// The header and `first` go out in one write, so that a kill leaves both or an empty file.
    pub fn create(path: PathBuf, first: &Frame, segment: i32) -> Result<Self, Error> {
        let bytes = [MAGIC.as_slice(), &VERSION.to_le_bytes(), &first.encode(segment)?].concat();
        let mut file = File::create_new(&path).map_err(Error::io(&path))?;
        file.write_all(&bytes).map_err(Error::io(&path))?;
        Ok(Self { file, path, length: bytes.len() as u64 })
    }

    pub fn append(&mut self, frame: &Frame, segment: i32) -> Result<(), Error> {
        let bytes = frame.encode(segment)?;
        self.file.write_all(&bytes).map_err(Error::io(&self.path))?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Where the file is now. `None` if it has been deleted, or if the system does not say.
    pub fn path_now(&self) -> Option<PathBuf> {
        #[cfg(target_os = "linux")]
        let link = Some(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.file)));
        #[cfg(not(target_os = "linux"))]
        let link: Option<String> = None;
        std::fs::read_link(link?).ok().filter(|path| path.exists())
    }

    /// A sync that can run on another thread.
    pub fn sync(&self) -> Result<impl FnOnce() -> Result<(), Error> + use<>, Error> {
        let (file, path) = (self.file.try_clone().map_err(Error::io(&self.path))?, self.path.clone());
        Ok(move || file.sync_data().map_err(Error::io(&path)))
    }
}

/// Where one table's stream lies in the file.
struct Extent {
    table: String,
    offset: u64,
    length: u64,
}

/// The checked frames of a journal.
pub struct JournalReader {
    bytes: Joined,
    pub path: PathBuf,
    extents: Vec<Extent>,
    /// Set if reading stopped at a bad frame. A frame that is merely cut short is not damage: it
    /// is what a running or killed writer leaves.
    pub damage: Option<Error>,
}

impl JournalReader {
    pub fn open(pieces: &[Piece], max_frames: usize) -> Result<Self, Error> {
        let bytes = Joined::open(pieces)?;
        let path = &bytes.path.clone();
        let gap = format!("the piece that begins at byte {} is missing", bytes.length());
        let damage = bytes.has_gap.then(|| Error::damaged(path, gap));
        let header = bytes.read(0, HEADER_BYTES)?;
        let mut reader = Self { bytes, path: path.clone(), extents: Vec::new(), damage };
        match header.split_first_chunk::<8>().map(|(magic, rest)| (magic, <[u8; 4]>::try_from(rest))) {
            Some((MAGIC, Ok(version))) => Error::check_version(path, u32::from_le_bytes(version))?,
            Some((MAGIC, Err(_))) => return Ok(reader),
            None if MAGIC.starts_with(&header) => return Ok(reader),
            _ => return Err(Error::Foreign { path: path.clone() }),
        }
        let mut offset = HEADER_BYTES;
        for _ in 0..max_frames {
            match reader.index_frame(offset) {
                Ok(Some(next)) => offset = next,
                Ok(None) => break,
                Err(error) => {
                    reader.damage = Some(error);
                    break;
                }
            }
        }
        Ok(reader)
    }

    /// Returns the offset of the next frame, or `None` where the file ends.
    fn index_frame(&mut self, offset: u64) -> Result<Option<u64>, Error> {
        let head = self.bytes.read(offset, FRAME_HEAD_BYTES)?;
        let ([length, checksum], []) = head.as_chunks::<4>() else { return Ok(None) };
        let (length, checksum) = (u32::from_le_bytes(*length), u32::from_le_bytes(*checksum));
        let bad = || Error::damaged(&self.path, format!("a bad frame at byte {offset}"));
        if length == 0 || length > MAX_FRAME_BYTES {
            return Err(bad());
        }
        let payload = self.bytes.read(offset + FRAME_HEAD_BYTES, length.into())?;
        if payload.len() < length as usize {
            return Ok(None);
        }
        if crc32fast::hash(&payload) != checksum {
            return Err(bad());
        }
        let end = offset + FRAME_HEAD_BYTES + u64::from(length);
        let (mut rest, mut extents) = (payload.as_slice(), Vec::new());
        while !rest.is_empty() {
            if extents.len() == MAX_TABLES_IN_FRAME {
                return Err(bad());
            }
            let (name, stream) = take_field(&mut rest).zip(take_field(&mut rest)).ok_or_else(bad)?;
            extents.push(Extent {
                table: String::from_utf8_lossy(name).into_owned(),
                offset: end - (rest.len() + stream.len()) as u64,
                length: stream.len() as u64,
            });
        }
        self.extents.append(&mut extents);
        Ok(Some(end))
    }

    /// For a journal that will not be sealed while it is read.
    pub fn release(&mut self) {
        self.bytes.release();
    }

    /// The tables that have rows here, sorted.
    pub fn tables(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.extents.iter().map(|extent| extent.table.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub fn batches(&self, table: &str) -> impl Iterator<Item = Result<RecordBatch, Error>> {
        let extents = self.extents.iter().filter(move |extent| extent.table == table);
        extents.map(|extent| {
            let stream = self.bytes.read(extent.offset, extent.length)?;
            limits::decode_stream(&stream).map_err(|error| Error::damaged(&self.path, error))
        })
    }
}

pub fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk::<4>()?;
    let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Some(field)
}
