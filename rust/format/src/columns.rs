//! Reads rows straight from Arrow's arrays, for the tables that grow with the length of a run.
//!
//! Going through serde takes twenty times as long. Each function gives `None` for a batch that is not
//! laid out as our writer does it, and serde then reads that batch or says what is wrong with it.

use std::ops::Range;
use std::str::FromStr;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, BooleanArray, Int32Array, ListArray, StringArray, StructArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};

use crate::Bytes;

#[derive(Clone, Copy)]
pub struct Columns<'a>(pub &'a StructArray);

/// A column that may have nulls.
#[derive(Clone, Copy)]
pub struct Nullable<'a> {
    values: &'a [i64],
    valid: Option<&'a BooleanBuffer>,
}

/// A column of lists of structs.
pub struct Lists<'a> {
    lists: &'a ListArray,
    pub items: Columns<'a>,
}

impl Nullable<'_> {
    #[inline]
    pub fn get(self, row: usize) -> Option<i64> {
        self.valid.is_none_or(|valid| valid.value(row)).then(|| self.values[row])
    }

    #[inline]
    pub fn bytes(self, row: usize) -> Option<Bytes> {
        self.get(row).map(Bytes)
    }
}

impl Lists<'_> {
    /// Which of the items are this row's.
    #[inline]
    pub fn get(&self, row: usize) -> Option<Range<usize>> {
        let offset = |row: usize| self.lists.value_offsets()[row].unsigned_abs() as usize;
        self.lists.is_valid(row).then(|| offset(row)..offset(row + 1))
    }

    pub fn has_nulls(&self) -> bool {
        self.lists.null_count() > 0
    }
}

impl<'a> Columns<'a> {
    pub fn rows(self) -> Range<usize> {
        0..self.0.len()
    }

    fn full(self, name: &str) -> Option<&'a ArrayRef> {
        self.0.column_by_name(name).filter(|column| column.null_count() == 0)
    }

    pub fn numbers(self, name: &str) -> Option<&'a [i64]> {
        Some(self.full(name)?.as_primitive_opt::<Int64Type>()?.values())
    }

    pub fn nullable(self, name: &str) -> Option<Nullable<'a>> {
        let column = self.0.column_by_name(name)?.as_primitive_opt::<Int64Type>()?;
        let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
        Some(Nullable { values: column.values(), valid: nulls.map(NullBuffer::inner) })
    }

    pub fn small(self, name: &str) -> Option<&'a Int32Array> {
        self.0.column_by_name(name)?.as_primitive_opt()
    }

    pub fn flags(self, name: &str) -> Option<&'a BooleanBuffer> {
        Some(self.full(name)?.as_boolean_opt()?.values())
    }

    /// A column that may have nulls, and that older recordings lack.
    #[allow(clippy::option_option, reason = "the outer `None` is for a foreign layout, as everywhere here")]
    pub fn optional_flags(self, name: &str) -> Option<Option<&'a BooleanArray>> {
        self.0.column_by_name(name).map_or(Some(None), |column| column.as_boolean_opt().map(Some))
    }

    pub fn text(self, name: &str) -> Option<&'a StringArray> {
        self.full(name)?.as_string_opt()
    }

    /// A column of a few names. In a dictionary, each is parsed once.
    pub fn names<T: FromStr + Copy>(self, name: &str) -> Option<Vec<T>> {
        let parse =
            |text: &StringArray| text.iter().map(|name| name?.parse().ok()).collect::<Option<Vec<T>>>();
        let Some(dictionary) = self.full(name)?.as_dictionary_opt::<Int32Type>() else {
            return parse(self.text(name)?);
        };
        let (names, keys) = (parse(dictionary.values().as_string_opt()?)?, dictionary.keys().values());
        let index = |key: &i32| key.cast_unsigned() as usize;
        let highest = keys.iter().fold(0, |highest, key| key.cast_unsigned().max(highest));
        match names[..] {
            _ if highest as usize >= names.len() => None,
            [only] => Some(vec![only; keys.len()]),
            _ => Some(keys.iter().map(|key| names[index(key)]).collect()),
        }
    }

    pub fn members(self, name: &str) -> Option<Self> {
        self.full(name)?.as_struct_opt().map(Columns)
    }

    pub fn lists(self, name: &str) -> Option<Lists<'a>> {
        let lists = self.0.column_by_name(name)?.as_list_opt::<i32>()?;
        let items = lists.values().as_struct_opt().filter(|items| items.null_count() == 0)?;
        Some(Lists { lists, items: Columns(items) })
    }
}
