//! What a file may hold. A few bytes can stand for billions of rows, so this is checked before decoding.
//!
//! The limits are far above what a writer makes, and `docs/understand/limits.md` states them.

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_schema::{DataType, Fields};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};

use crate::error::Failure;

/// Of one table, counting lists, structs and their members.
const MAX_COLUMNS: u64 = 256;
/// In one column of a Parquet file. A full journal holds less than half as many.
const MAX_VALUES: u64 = 1 << 24;
/// Of a Parquet file: as it is stored, once it is decompressed, and of its text once that is decoded.
const MAX_BYTES: u64 = 512 << 20;

fn at_most(what: &str, found: u64, limit: u64) -> Result<(), Failure> {
    if found > limit {
        return Err(format!("it has {found} {what}, and the limit is {limit}").into());
    }
    Ok(())
}

/// Takes only types in which every value occupies space of its own, so that bytes bound rows.
pub fn check_columns(fields: &Fields) -> Result<(), Failure> {
    let mut pending: Vec<_> = fields.iter().map(|field| field.data_type()).collect();
    let mut count = 0;
    while let Some(data_type) = pending.pop() {
        count += 1;
        match data_type {
            DataType::List(item) | DataType::LargeList(item) => pending.push(item.data_type()),
            DataType::Struct(members) if !members.is_empty() => {
                pending.extend(members.iter().map(|member| member.data_type()));
            }
            DataType::Boolean | DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary => {}
            other if other.is_primitive() => {}
            _ => return Err("it has a column of a type that the format does not use".into()),
        }
    }
    if count == 0 { Err("it has no columns".into()) } else { at_most("columns", count, MAX_COLUMNS) }
}

/// One of a journal's Arrow streams. Arrow itself bounds what a message's length can make it allocate.
pub fn decode_stream(stream: &[u8]) -> Result<RecordBatch, Failure> {
    let mut reader = StreamReader::try_new(stream, None)?;
    check_columns(reader.schema().fields())?;
    Ok(reader.next().ok_or("a table has no rows")??)
}

pub fn check_file_size(bytes: u64) -> Result<(), Failure> {
    at_most("bytes", bytes, MAX_BYTES)
}

pub fn check_footer(metadata: &ParquetMetaData) -> Result<(), Failure> {
    fn sum(sizes: impl Iterator<Item = i64>) -> u64 {
        sizes.map(i64::cast_unsigned).fold(0, u64::saturating_add)
    }
    let groups = metadata.row_groups();
    let chunks = || groups.iter().flat_map(RowGroupMetaData::columns);
    at_most("rows", sum(groups.iter().map(RowGroupMetaData::num_rows)), MAX_VALUES)?;
    for column in 0..metadata.file_metadata().schema_descr().num_columns() {
        let values = groups.iter().map(|group| group.column(column).num_values());
        at_most("values in a column", sum(values), MAX_VALUES)?;
    }
    at_most("bytes of pages", sum(chunks().map(ColumnChunkMetaData::uncompressed_size)), MAX_BYTES)?;
    let text = chunks().filter_map(ColumnChunkMetaData::unencoded_byte_array_data_bytes);
    at_most("bytes of text", sum(text), MAX_BYTES)
}
