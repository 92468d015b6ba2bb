//! Reads rows straight from Arrow's arrays, for the tables that grow with the length of a run or a step.
//!
//! Going through serde takes twenty times as long. Each function gives `None` for a batch that is not
//! laid out as our writer does it, and serde then reads that batch or says what is wrong with it.

use std::borrow::Cow;
use std::str::FromStr;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, RecordBatch, StringArray, StructArray};

use crate::{Bytes, Category, Device, Micros, Phase, SiteId, Step};

/// A type whose values can be read from one array.
pub trait Column: Default {
    /// Its array may have nulls, and an older recording may lack it.
    const NULLABLE: bool = false;

    /// The result overwrites a value with the one at an index, and so reuses the buffers of text and lists.
    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<Self>>;
}

/// Each row takes over the buffers of the one before. With `None`, no row has been visited.
pub fn visit_rows<T: Column + Clone>(batch: &RecordBatch, mut visit: impl FnMut(Cow<'_, T>)) -> Option<()> {
    let (read, mut row) = (T::reader(&StructArray::from(batch.clone()))?, T::default());
    let last = batch.num_rows().checked_sub(1)?;
    for index in 0..last {
        read(index, &mut row);
        visit(Cow::Borrowed(&row));
    }
    // A trace is one large row, which its visitor would otherwise copy.
    read(last, &mut row);
    visit(Cow::Owned(row));
    Some(())
}

fn checked<T: Column>(array: &dyn Array) -> Option<impl Fn(usize, &mut T) + use<T>> {
    if T::NULLABLE || array.null_count() == 0 { T::reader(array) } else { None }
}

/// Reads the member of that `name` into one `field` of a struct.
pub fn member<S, T: Column, F: Fn(&mut S) -> &mut T>(
    members: &StructArray,
    name: &str,
    field: F,
) -> Option<impl Fn(usize, &mut S) + use<S, T, F>> {
    let read = match members.column_by_name(name) {
        Some(array) => Some(checked(array)?),
        None if T::NULLABLE => None,
        None => return None,
    };
    Some(move |index, value: &mut S| {
        if let Some(read) = &read {
            read(index, field(value));
        }
    })
}

/// Makes a struct a [`Column`]. It does not compile unless every field is named.
macro_rules! struct_column {
    ($name:ident: $($field:ident),*) => {
        impl $crate::columns::Column for $name {
            #[inline]
            fn reader(array: &dyn arrow_array::Array) -> Option<impl Fn(usize, &mut Self) + use<>> {
                let members = arrow_array::cast::AsArray::as_struct_opt(array)?;
                $(let $field =
                    $crate::columns::member(members, stringify!($field), |value: &mut Self| &mut value.$field)?;)*
                Some(move |index, value: &mut Self| {
                    let Self { $($field: _),* } = value;
                    $($field(index, value);)*
                })
            }
        }
    };
}
pub(crate) use struct_column;

macro_rules! number_columns {
    ($arrow:ty: $($name:ty = $wrap:path),*) => {$(
        impl Column for $name {
            #[inline]
            fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<>> {
                let numbers = array.as_primitive_opt::<$arrow>()?.values().clone();
                Some(move |index: usize, value: &mut Self| *value = $wrap(numbers[index]))
            }
        }
    )*};
}
number_columns!(Int64Type: i64 = i64::from, Bytes = Bytes, Micros = Micros, Step = Step);
number_columns!(Int32Type: i32 = i32::from, SiteId = SiteId);

impl Column for bool {
    #[inline]
    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<>> {
        let flags = array.as_boolean_opt()?.values().clone();
        Some(move |index, value: &mut Self| *value = flags.value(index))
    }
}

impl Column for String {
    #[inline]
    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<>> {
        let text: StringArray = array.as_string_opt()?.clone();
        Some(move |index, value: &mut Self| text.value(index).clone_into(value))
    }
}

impl<T: Column> Column for Option<T> {
    const NULLABLE: bool = true;

    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<T>> {
        let (read, nulls) = (T::reader(array)?, array.nulls().filter(|_| array.null_count() > 0).cloned());
        Some(move |index, value: &mut Self| match &nulls {
            Some(nulls) if nulls.is_null(index) => *value = None,
            _ => read(index, value.get_or_insert_default()),
        })
    }
}

impl<T: Column> Column for Vec<T> {
    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<T>> {
        let lists = array.as_list_opt::<i32>()?;
        let offsets = lists.offsets().clone();
        let offset = move |index: usize| offsets[index].unsigned_abs() as usize;
        // A slice of a batch still has the items of the other rows.
        let first = offset(0);
        let read = checked(&lists.values().slice(first, offset(lists.len()) - first))?;
        Some(move |index, list: &mut Self| {
            let items = offset(index) - first..offset(index + 1) - first;
            list.resize_with(items.len(), T::default);
            for (item, value) in items.zip(list) {
                read(item, value);
            }
        })
    }
}

/// One of a few names. In a dictionary, each is parsed once.
pub trait Name: FromStr + Copy + Default {}
impl Name for Category {}
impl Name for Device {}
impl Name for Phase {}

impl<T: Name> Column for T {
    fn reader(array: &dyn Array) -> Option<impl Fn(usize, &mut Self) + use<T>> {
        let dictionary = array.as_dictionary_opt::<Int32Type>();
        let text: &StringArray =
            dictionary.map_or(array, |dictionary| dictionary.values()).as_string_opt()?;
        let names: Vec<T> = text.iter().map(|name| name?.parse().ok()).collect::<Option<_>>()?;
        let keys = dictionary.map(|dictionary| dictionary.keys().values().clone());
        if keys.iter().flatten().any(|key| key.cast_unsigned() as usize >= names.len()) {
            return None;
        }
        Some(move |index: usize, value: &mut Self| {
            *value = names[keys.as_ref().map_or(index, |keys| keys[index].cast_unsigned() as usize)];
        })
    }
}
