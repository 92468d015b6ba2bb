//! Reads one trace of a segment without decoding the others.
//!
//! A sealed trace is a row group of its own, so the few columns that name it are read first, and then
//! only its group.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StructArray};
use serde::de::DeserializeOwned;

use crate::columns::Columns;
use crate::reader::visit_rows;
use crate::sealed::Selection;
use crate::tables::{TraceBlock, TraceEvent, TraceHead, TraceRole, TraceRow};
use crate::{Device, Error, SegmentReader, Table};

impl SegmentReader {
    /// Which traces there are, by device and role.
    pub fn trace_heads(&self) -> Vec<TraceHead> {
        let mut last = BTreeMap::new();
        self.scan_selected(TraceRow::NAME, Selection::Columns(TraceHead::COLUMNS), |path, batch| {
            last.extend(heads(path, batch)?.into_iter().map(|head| ((head.device, head.role), head)));
            Ok(())
        });
        last.into_values().collect()
    }

    /// A bad file gives `None`, and a warning.
    pub fn trace(&self, device: Device, role: TraceRole) -> Option<TraceRow> {
        let position = |path: &Path, batch: &RecordBatch| {
            Ok(heads(path, batch)?.iter().rposition(|head| (head.device, head.role) == (device, role)))
        };
        let wanted = |path: &Path, batch: &RecordBatch| Ok(position(path, batch)?.is_some());
        let mut last = None;
        self.scan_selected(
            TraceRow::NAME,
            Selection::LastGroup(TraceHead::COLUMNS, &wanted),
            |path, batch| {
                if let Some(row) = position(path, batch)? {
                    last = decode(path, &batch.slice(row, 1))?;
                }
                Ok(())
            },
        );
        last
    }
}

fn heads(path: &Path, batch: &RecordBatch) -> Result<Vec<TraceHead>, Error> {
    fn rows<T: DeserializeOwned>(batch: &RecordBatch) -> Result<Vec<T>, crate::error::Failure> {
        let indices = TraceHead::COLUMNS.iter().map(|name| batch.schema_ref().index_of(name));
        Ok(serde_arrow::from_record_batch(&batch.project(&indices.collect::<Result<Vec<_>, _>>()?)?)?)
    }
    rows(batch).map_err(|error| Error::damaged(path, error))
}

/// `row` has one row. Its two long lists are read straight from their arrays, and serde gets them empty.
fn decode(path: &Path, row: &RecordBatch) -> Result<Option<TraceRow>, Error> {
    let items = |name| -> Option<StructArray> {
        Some(row.column_by_name(name)?.as_list_opt::<i32>()?.iter().next()??.as_struct_opt()?.clone())
    };
    let quick = || {
        let events = TraceEvent::read_columns(Columns(&items("events")?))?;
        let blocks = TraceBlock::read_columns(Columns(&items("blocks")?))?;
        let columns = row.schema_ref().fields().iter().zip(row.columns()).map(|(field, column)| {
            if ["events", "blocks"].contains(&field.name().as_str()) {
                emptied(column)
            } else {
                column.clone()
            }
        });
        Some((events, blocks, RecordBatch::try_new(row.schema(), columns.collect()).ok()?))
    };
    let (quick, mut trace) = (quick(), None);
    let rest = quick.as_ref().map_or(row, |(.., rest)| rest);
    visit_rows(path, rest, |found: Cow<'_, TraceRow>| trace = Some(found.into_owned()))?;
    Ok(match quick {
        Some((events, blocks, _)) => trace.map(|trace| TraceRow { events, blocks, ..trace }),
        None => trace,
    })
}

/// A column of one list, without the list's items.
fn emptied(column: &ArrayRef) -> ArrayRef {
    let (item, _, values, _) = column.as_list::<i32>().clone().into_parts();
    let offsets = arrow_buffer::OffsetBuffer::new_zeroed(1);
    std::sync::Arc::new(arrow_array::ListArray::new(item, offsets, values.slice(0, 0), None))
}
