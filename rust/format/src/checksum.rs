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
fn compute(path: &Path, value: &str) -> Result<Option<(usize, String)>, Failure> {
    let mut bytes = fs::read(path)?;
    let at = bytes.windows(BLANK.len()).rposition(|window| window == value.as_bytes());
    Ok(at.map(|at| {
        bytes[at..][..BLANK.len()].copy_from_slice(BLANK.as_bytes());
        (at, format!("crc32:{:08x}", crc32fast::hash(&bytes)))
    }))
}

pub fn fill_in(path: &Path) -> Result<(), Failure> {
    let (at, value) = compute(path, BLANK)?.ok_or("the file changed while it was being written")?;
    let mut file = OpenOptions::new().write(true).open(path)?;
    file.seek(SeekFrom::Start(at as u64))?;
    Ok(file.write_all(value.as_bytes())?)
}

pub fn verify(path: &Path, value: &str) -> Result<(), Failure> {
    match compute(path, value)? {
        Some((_, right)) if right == value => Ok(()),
        _ => Err("its checksum is wrong".into()),
    }
}
