//! The checksum of a Parquet file, without which a damaged page can decode into wrong numbers.
//!
//! It is the CRC-32 of the whole file, and lies in the file's own metadata, where other tools pass
//! over it. Its own digits count as zeros.

use std::fs::{self, OpenOptions};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use crate::error::Failure;

pub const KEY: &str = "memprof.checksum";
/// The value with which a file is written.
pub const BLANK: &str = "crc32:00000000";

/// Returns where `value` lies in the file, and what it should be.
fn compute(file: &[u8], value: &str) -> Option<(usize, String)> {
    let at = file.windows(BLANK.len()).rposition(|window| window == value.as_bytes())?;
    let mut sum = crc32fast::Hasher::new();
    for piece in [&file[..at], BLANK.as_bytes(), &file[at + BLANK.len()..]] {
        sum.update(piece);
    }
    Some((at, format!("crc32:{:08x}", sum.finalize())))
}

pub fn fill_in(path: &Path) -> Result<(), Failure> {
    let (at, value) =
        compute(&fs::read(path)?, BLANK).ok_or("the file changed while it was being written")?;
    let mut file = OpenOptions::new().write(true).open(path)?;
    file.seek(SeekFrom::Start(at as u64))?;
    Ok(file.write_all(value.as_bytes())?)
}

pub fn verify(file: &[u8], value: &str) -> Result<(), Failure> {
    match compute(file, value) {
        Some((_, right)) if right == value => Ok(()),
        _ => Err("its checksum is wrong".into()),
    }
}
