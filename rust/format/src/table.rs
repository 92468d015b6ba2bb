//! What makes a row type a table: a name, an Arrow schema derived from its fields, and a bound.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, FieldRef};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::Error;

/// A row type of the format.
pub trait Table: Clone + Serialize + DeserializeOwned {
    /// The first word of the table's file names.
    const NAME: &'static str;
    /// Set for tables that repeat or update rows, so that their sealed size is bounded.
    const THINNING: Option<Thinning> = None;
    /// Set for tables that gain rows with every step or sample, and that no other row refers to. Their
    /// rows may be dropped while the disk is stalled.
    const DROPPABLE: bool = false;
    /// Set for tables of a few large rows. Each is sealed as a row group, so that it can be read alone.
    const BULKY: bool = false;

    /// Columns of a few names, which [`Self::read_columns`] takes as dictionaries.
    const DICTIONARIES: &'static [&'static str] = &[];

    /// A quicker way than serde's to each row of a batch. With `None`, no row has been visited.
    fn read_columns(_batch: &RecordBatch, _visit: impl FnMut(Cow<'_, Self>)) -> Option<()> {
        None
    }

    /// Where a later row replaces an earlier one, what the two have in common.
    fn key(&self) -> impl Ord + use<Self> {}

    /// The table's own columns. The files also have a leading `segment` column.
    fn fields() -> Result<Vec<FieldRef>, Error> {
        let options = TracingOptions::default()
            .enums_without_data_as_strings(true)
            .strings_as_large_utf8(false)
            .sequence_as_large_list(false);
        let fields =
            Vec::<FieldRef>::from_type::<Self>(options).map_err(|error| Error::encode(Self::NAME, error))?;
        Ok(fields.iter().map(plain).collect())
    }
}

/// Sealing keeps at most `keep` evenly spaced rows for each value of `key`, and always the last.
#[derive(Clone, Copy, Debug)]
pub struct Thinning {
    pub key: &'static [&'static str],
    pub keep: usize,
}

/// Stores enums as plain strings, which every reader takes. Parquet compresses them on its own.
fn plain(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Dictionary(..) => DataType::Utf8,
        DataType::List(item) => DataType::List(plain(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain).collect()),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
