//! Turns a journal into one Parquet file for each of its tables.
//!
//! Each file appears whole, by a rename, and the journal goes last. So at every instant each row
//! is in a file that a reader accepts.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_schema::ArrowError;
use arrow_schema::{DataType, Schema};
use arrow_select::filter::filter_record_batch;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::error::Failure;
use crate::journal::JournalReader;
use crate::names::PartId;
use crate::phase_totals::{self, PhaseTotals};
use crate::pieces::Piece;
use crate::reader::visit_rows;
use crate::sealed::{TABLES_KEY, VERSION_KEY};
use crate::table::Thinning;
use crate::tables::PhaseRow;
use crate::{Error, Table, VERSION, checksum, tables};

/// Bounds the memory that sealing takes inside the training process.
const ROW_GROUP_ROWS: usize = 128 * 1024;

pub fn seal(folder: &Path, id: PartId) -> Result<(), Error> {
    let path = folder.join(id.journal_name());
    let mut journal = JournalReader::open(&[Piece { start: 0, path: path.clone() }], usize::MAX)?;
    if let Some(damage) = journal.damage.take() {
        return Err(damage);
    }
    for table in journal.tables() {
        let name = id.parquet_name(table);
        let (temporary, target) = (folder.join(format!(".{name}.tmp")), folder.join(name));
        let written =
            write_table(&journal, table, &temporary).and_then(|()| Ok(fs::rename(&temporary, &target)?));
        if let Err(error) = written {
            let _ = fs::remove_file(&temporary);
            return Err(Error::Io { path: target, source: std::io::Error::other(error) });
        }
    }
    fs::remove_file(&path).map_err(Error::io(&path))
}

fn write_table(journal: &JournalReader, table: &str, path: &Path) -> Result<(), Failure> {
    let entry = tables::ALL.iter().find(|entry| entry.name == table);
    let thinning = entry.and_then(|entry| entry.thinning);
    let mut thinner = thinning.map(|thinning| Thinner::count(journal, table, thinning)).transpose()?;
    let mut batches = journal.batches(table).peekable();
    let schema = match batches.peek() {
        Some(Ok(batch)) => batch.schema(),
        _ => return Err("the journal changed while it was being sealed".into()),
    };
    let properties = properties(&schema, &journal.tables(), entry.is_some_and(|entry| entry.bulky));
    let mut writer = ArrowWriter::try_new(File::create(path)?, schema, Some(properties))?;
    let mut totals = (table == PhaseRow::NAME).then(PhaseTotals::default);
    for batch in batches {
        let batch = batch?;
        if let Some(totals) = &mut totals {
            visit_rows(path, &batch, |row: Cow<'_, PhaseRow>| totals.add(&row))?;
        }
        match &mut thinner {
            Some(thinner) => writer.write(&thinner.thin(&batch)?)?,
            None => writer.write(&batch)?,
        }
    }
    if let Some(totals) = totals {
        let totals = serde_json::to_string(&totals.finish())?;
        writer.append_key_value_metadata(KeyValue::new(phase_totals::KEY.to_owned(), totals));
    }
    let file = writer.into_inner()?;
    checksum::fill_in(path)?;
    Ok(file.sync_all()?)
}

fn properties(schema: &Schema, tables: &[&str], bulky: bool) -> WriterProperties {
    let metadata = vec![
        KeyValue::new(VERSION_KEY.to_owned(), VERSION.to_string()),
        KeyValue::new(TABLES_KEY.to_owned(), tables.join(",")),
        KeyValue::new(checksum::KEY.to_owned(), checksum::BLANK.to_owned()),
    ];
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(if bulky { 1 } else { ROW_GROUP_ROWS }))
        .set_key_value_metadata(Some(metadata));
    // In such a row, the same sizes come again layer after layer. zstd finds that in plain values.
    if bulky {
        properties = properties.set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
    }
    // Times and steps only rise, so their differences are far smaller than a dictionary of them.
    for field in schema.fields() {
        if field.data_type() == &DataType::Int64 && ["time_us", "step"].contains(&field.name().as_str()) {
            properties = properties
                .set_column_dictionary_enabled(field.name().as_str().into(), false)
                .set_column_encoding(field.name().as_str().into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    properties.build()
}

/// Applies a [`Thinning`] in two passes: one to count each key's rows, one to choose among them.
struct Thinner {
    thinning: Thinning,
    /// For each key: its number of rows, and how many of them are still to come.
    rows: HashMap<Vec<u8>, (usize, usize)>,
}

impl Thinner {
    fn count(journal: &JournalReader, table: &str, thinning: Thinning) -> Result<Self, Failure> {
        let mut rows: HashMap<_, (usize, usize)> = HashMap::new();
        for batch in journal.batches(table) {
            for key in keys(&batch?, thinning.key)? {
                let (total, to_come) = rows.entry(key).or_default();
                *total += 1;
                *to_come += 1;
            }
        }
        Ok(Self { thinning, rows })
    }

    fn thin(&mut self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let kept = keys(batch, self.thinning.key)?.into_iter().map(|key| {
            self.rows.get_mut(&key).map(|(total, to_come)| {
                *to_come -= 1;
                to_come.is_multiple_of(total.div_ceil(self.thinning.keep))
            })
        });
        filter_record_batch(batch, &kept.collect::<BooleanArray>())
    }
}

pub fn keys(batch: &RecordBatch, names: &[&str]) -> Result<Vec<Vec<u8>>, ArrowError> {
    let schema = batch.schema();
    let columns = names.iter().map(|name| Ok(batch.column(schema.index_of(name)?).clone()));
    let columns = columns.collect::<Result<Vec<_>, ArrowError>>()?;
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
    let rows = RowConverter::new(fields)?.convert_columns(&columns)?;
    Ok(rows.iter().map(|row| row.as_ref().to_vec()).collect())
}
