//! The checksum of a Parquet file, without which a damaged page can decode into wrong numbers.
//!
//! It is the CRC-32 of the whole file, and lies in the file's own metadata, where other tools pass
//! over it. Its own digits count as zeros.

use std::fs::OpenOptions;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use parquet::file::reader::ChunkReader;

use crate::error::Failure;

pub const KEY: &str = "memprof.checksum";
/// The value with which a file is written.
pub const BLANK: &str = "crc32:00000000";

const PIECE: u64 = 256 << 10;
/// A file ends with its footer's length and four letters.
const TAIL: u64 = 8;

/// Where in the footer `value` lies.
fn find(file: &impl ChunkReader, value: &str) -> Option<u64> {
    let end = file.len().checked_sub(TAIL)?;
    let length = u32::from_le_bytes(file.get_bytes(end, 4).ok()?[..].try_into().ok()?);
    let start = end.checked_sub(length.into())?;
    let footer = file.get_bytes(start, length as usize).ok()?;
    Some(start + footer.windows(BLANK.len()).rposition(|window| window == value.as_bytes())? as u64)
}

/// What the value at `at` should be.
fn compute(file: &impl ChunkReader, at: u64) -> Result<String, Failure> {
    let mut sum = crc32fast::Hasher::new();
    for (range, then) in [(0..at, BLANK), (at + BLANK.len() as u64..file.len(), "")] {
        for start in range.clone().step_by(usize::try_from(PIECE)?) {
            sum.update(&file.get_bytes(start, PIECE.min(range.end - start).try_into()?)?);
        }
        sum.update(then.as_bytes());
    }
    Ok(format!("crc32:{:08x}", sum.finalize()))
}

pub fn fill_in(path: &Path) -> Result<(), Failure> {
    let mut file = OpenOptions::new().read(true).write(true).open(path)?;
    let at = find(&file, BLANK).ok_or("the file changed while it was being written")?;
    let value = compute(&file, at)?;
    file.seek(SeekFrom::Start(at))?;
    Ok(file.write_all(value.as_bytes())?)
}

pub fn verify(file: &impl ChunkReader, value: &str) -> Result<(), Failure> {
    match find(file, value) {
        Some(at) if compute(file, at)? == value => Ok(()),
        _ => Err("its checksum is wrong".into()),
    }
}
