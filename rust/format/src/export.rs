//! A table as Arrow batches for other tools: one schema for all ranks, whichever release wrote them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BooleanArray, Int32Array, ListArray, RecordBatch, StructArray, new_null_array,
};
use arrow_schema::{ArrowError, DataType, Field, Fields, Schema, SchemaRef};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;

use crate::seal::keys;
use crate::sealed::Selection;
use crate::tables::Entry;
use crate::{Error, Rank, SegmentReader};

/// Reads one table, with the columns `rank` and `segment` before its own.
pub struct Export {
    entry: &'static Entry,
    own: Fields,
    pub schema: SchemaRef,
}

impl Export {
    pub fn new(entry: &'static Entry) -> Result<Self, Error> {
        let own = Fields::from((entry.fields)()?);
        let leading = ["rank", "segment"].map(|name| Arc::new(Field::new(name, DataType::Int32, false)));
        let schema = Schema::new(leading.into_iter().chain(own.iter().cloned()).collect::<Fields>());
        Ok(Self { entry, own, schema: Arc::new(schema) })
    }

    /// The segment's rows, journals included. Where the last row of a key wins, only that is kept.
    /// A bad file becomes a warning of the reader.
    pub fn read(&self, rank: Rank, segment: &SegmentReader) -> Result<Vec<RecordBatch>, Error> {
        let mut batches = Vec::new();
        segment.scan_batches(self.entry.name, Selection::All(&[]), |path, batch| {
            let labelled = self.labelled([rank.0, segment.number], batch);
            batches.push(labelled.map_err(|error| Error::damaged(path, error))?);
            Ok(())
        });
        match self.entry.thinning.filter(|thinning| thinning.keep == 1) {
            Some(thinning) => Ok(vec![
                self.last_of_each(&batches, thinning.key)
                    .map_err(|error| Error::encode(self.entry.name, error))?,
            ]),
            None => Ok(batches),
        }
    }

    fn labelled(&self, labels: [i32; 2], batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let leading =
            labels.map(|label| Arc::new(Int32Array::from_value(label, batch.num_rows())) as ArrayRef);
        let own = columns(&self.own, &StructArray::from(batch.clone()))?;
        RecordBatch::try_new(self.schema.clone(), leading.into_iter().chain(own).collect())
    }

    fn last_of_each(&self, batches: &[RecordBatch], key: &[&str]) -> Result<RecordBatch, ArrowError> {
        let all = concat_batches(&self.schema, batches)?;
        let mut seen = HashSet::new();
        let mut kept: Vec<_> = keys(&all, key)?.into_iter().rev().map(|key| seen.insert(key)).collect();
        kept.reverse();
        filter_record_batch(&all, &BooleanArray::from(kept))
    }
}

/// A column that an earlier release lacked is null, and one that a later release added is dropped.
fn columns(wanted: &Fields, found: &StructArray) -> Result<Vec<ArrayRef>, ArrowError> {
    let column = |field: &Arc<Field>| match found.column_by_name(field.name()) {
        Some(column) => conform(field.data_type(), column),
        None => Ok(new_null_array(field.data_type(), found.len())),
    };
    wanted.iter().map(column).collect()
}

fn conform(wanted: &DataType, found: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    Ok(match (wanted, found.as_struct_opt(), found.as_list_opt::<i32>()) {
        (DataType::Struct(fields), Some(found), _) => {
            Arc::new(StructArray::try_new(fields.clone(), columns(fields, found)?, found.nulls().cloned())?)
        }
        (DataType::List(item), _, Some(found)) => Arc::new(ListArray::try_new(
            item.clone(),
            found.offsets().clone(),
            conform(item.data_type(), found.values())?,
            found.nulls().cloned(),
        )?),
        _ => found.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_of_other_releases_are_filled_in_or_dropped() {
        let field = |name| Field::new(name, DataType::Int32, true);
        let ones = || Arc::new(Int32Array::from(vec![1, 1])) as ArrayRef;
        let found = StructArray::new(vec![field("later"), field("both")].into(), vec![ones(), ones()], None);
        let read = columns(&vec![field("both"), field("new")].into(), &found).unwrap();
        assert_eq!(read, [ones(), new_null_array(&DataType::Int32, 2)]);
    }
}
