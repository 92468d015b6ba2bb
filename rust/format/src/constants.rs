//! The columns of a Parquet file that hold one number throughout, as most of a steady job's do.
//!
//! The footer's statistics give that number, which spares the reader a decoder for each.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use arrow_schema::{ArrowError, DataType, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;

#[derive(Clone, Copy, PartialEq)]
enum Constant {
    Null,
    Number(i64),
}

impl Constant {
    fn of(chunk: &ColumnChunkMetaData) -> Option<Self> {
        let Statistics::Int64(statistics) = chunk.statistics()? else { return None };
        match statistics.null_count_opt()?.cast_signed() {
            0 => statistics
                .min_opt()
                .filter(|min| Some(*min) == statistics.max_opt())
                .copied()
                .map(Self::Number),
            nulls => (nulls == chunk.num_values()).then_some(Self::Null),
        }
    }

    fn repeated(self, rows: usize) -> ArrayRef {
        Arc::new(match self {
            Self::Null => Int64Array::new_null(rows),
            Self::Number(number) => Int64Array::from(vec![number; rows]),
        })
    }
}

pub struct Constants {
    schema: SchemaRef,
    /// For each of the table's top-level columns.
    columns: Vec<Option<Constant>>,
    /// The columns that are left to decode.
    pub others: ProjectionMask,
}

impl Constants {
    pub fn of(footer: &ArrowReaderMetadata) -> Self {
        let (schema, leaves) = (footer.schema().clone(), footer.parquet_schema());
        let mut columns = vec![None; schema.fields().len()];
        for leaf in 0..leaves.num_columns() {
            let root = leaves.get_column_root_idx(leaf);
            if schema.field(root).data_type() == &DataType::Int64 {
                let groups =
                    footer.metadata().row_groups().iter().map(|group| Constant::of(group.column(leaf)));
                columns[root] = groups.reduce(|a, b| a.filter(|_| a == b)).flatten();
            }
        }
        let others =
            ProjectionMask::roots(leaves, (0..columns.len()).filter(|root| columns[*root].is_none()));
        Self { schema, columns, others }
    }

    /// Makes a batch of the other columns whole.
    pub fn fill_in(&self, others: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let mut decoded = others.columns().iter().cloned();
        let columns = self.columns.iter().filter_map(|constant| {
            constant.map_or_else(|| decoded.next(), |constant| Some(constant.repeated(others.num_rows())))
        });
        RecordBatch::try_new(self.schema.clone(), columns.collect())
    }
}
