//! Reads a container's items, or a sample of them, in a time that does not depend on its length.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use crate::class::{Kind, Node};
use crate::{Object, raw};

/// A container that is no longer than this is a record, whose keys have a meaning.
pub const SHORT: usize = 16;
/// A longer dictionary whose keys are words is more likely a cache than a table of names.
const LONGEST_TABLE_OF_NAMES: usize = 2048;
pub const LONGEST_NAME: usize = 100;
/// A dictionary, a set or a deque cannot be skipped through, so only this many of its first items are sampled.
const MAX_SKIPPED: usize = 20_000;
/// To reach the table of a cache that has a bound, all its entries must be passed over. Only this many
/// references are kept from each end.
const MAX_CACHE_REFERENCES: usize = 6_000_000;
const CACHE_END: usize = 4096;

pub struct Entry<'py> {
    pub index: usize,
    pub key: Option<Object<'py>>,
    pub value: Object<'py>,
}

/// Some entries, and the number that they stand for.
pub type Sample<'py> = (Vec<Entry<'py>>, usize);

enum Source<'py> {
    List(Bound<'py, PyList>),
    Tuple(Bound<'py, PyTuple>),
    Dict(Bound<'py, PyDict>),
    /// Iterators from the start and, if there is an order, from the end.
    Ends(Object<'py>, Option<Object<'py>>),
    /// An array's `flat`.
    Flat(Object<'py>),
    /// Keys and values in turn, without the middle of a long cache.
    Pairs(Vec<Object<'py>>),
}

pub struct Contents<'py> {
    source: Source<'py>,
    pub length: usize,
    /// Whether its items are many of one kind, a series, of which a sample will do.
    pub is_sampled: bool,
    /// The length at which it begins to drop old items.
    pub max_length: Option<usize>,
}

/// A key with a digit in it is most likely one of many, and not a field's name.
pub fn is_name(key: &Object<'_>) -> bool {
    let text = key.cast_exact::<pyo3::types::PyString>().ok();
    let text = text.filter(|text| text.len().is_ok_and(|length| length <= LONGEST_NAME));
    text.is_some_and(|text| text.to_str().is_ok_and(|text| !text.contains(char::is_numeric)))
}

impl<'py> Contents<'py> {
    /// None if the object is no container.
    pub fn of(Node { object, class }: &Node<'py>) -> PyResult<Option<Self>> {
        let read = |name| class.read(object, name);
        let (length, source) = match class.kind {
            Kind::Dict => return Ok(Some(Self::of_dict(object.cast::<PyDict>()?.clone()))),
            Kind::Cache => return Self::of_cache(object),
            Kind::List => object.cast::<PyList>().map(|list| (list.len(), Source::List(list.clone())))?,
            Kind::Tuple => {
                object.cast::<PyTuple>().map(|tuple| (tuple.len(), Source::Tuple(tuple.clone())))?
            }
            Kind::Set => (read("__len__")?.extract()?, Source::Ends(read("__iter__")?, None)),
            Kind::Deque => {
                (read("__len__")?.extract()?, Source::Ends(read("__iter__")?, Some(read("__reversed__")?)))
            }
            Kind::Array if read("dtype")?.getattr("kind")?.eq("O")? => {
                (read("size")?.extract()?, Source::Flat(read("flat")?))
            }
            _ => return Ok(None),
        };
        let max_length = if class.kind == Kind::Deque { read("maxlen")?.extract()? } else { None };
        Ok(Some(Self { source, length, is_sampled: length > SHORT, max_length }))
    }

    fn of_dict(dict: Bound<'py, PyDict>) -> Self {
        let length = dict.len();
        let has_names =
            || length <= LONGEST_TABLE_OF_NAMES && dict.iter().next().is_some_and(|(key, _)| is_name(&key));
        Self {
            length,
            is_sampled: length > SHORT && !has_names(),
            source: Source::Dict(dict),
            max_length: None,
        }
    }

    /// `cache_info()` would run Python code. A cache refers to the keys and results of its entries if it has a
    /// bound, then to its table, and last to its own attributes.
    fn of_cache(cache: &Object<'py>) -> PyResult<Option<Self>> {
        let (attributes, mut pairs, mut count) = (raw::instance_dict(cache)?, Vec::new(), 0);
        raw::each_referent(cache, |each| {
            pairs.extend((!each.is_instance_of::<PyType>()).then_some(each));
            if pairs.len() == 3 * CACHE_END {
                pairs.drain(CACHE_END..2 * CACHE_END);
            }
            count += 1;
            count < MAX_CACHE_REFERENCES
        });
        let table =
            pairs.iter().rposition(|each| each.is_exact_instance_of::<PyDict>() && !each.is(&attributes));
        let Some(at) = table.filter(|_| count < MAX_CACHE_REFERENCES) else { return Ok(None) };
        let mut contents = Self::of_dict(pairs[at].cast::<PyDict>()?.clone());
        if let Some(parameters) = attributes.cast::<PyDict>()?.get_item("cache_parameters")? {
            // That function's closure has `maxsize` and `typed`.
            contents.max_length =
                parameters.getattr("__closure__")?.get_item(0)?.getattr("cell_contents")?.extract()?;
        }
        if contents.max_length.is_some() {
            pairs.truncate(at);
            contents.length = if at < CACHE_END { at / 2 } else { contents.length };
            (contents.is_sampled, contents.source) = (contents.length > SHORT, Source::Pairs(pairs));
        }
        Ok(Some(contents))
    }

    pub fn first(&self, most: usize) -> PyResult<Vec<Entry<'py>>> {
        self.every(1, most.min(self.length))
    }

    /// Evenly spaced items of the older part, and the newest items, which is where a container grows. Each
    /// half has at most about `size / 2`.
    pub fn sample(self, size: usize) -> PyResult<[Sample<'py>; 2]> {
        let newest = self.last(self.length.min(size / 2))?;
        let (older, count) = (self.length - newest.len(), newest.len());
        let reach = match &self.source {
            Source::Dict(_) | Source::Ends(..) => MAX_SKIPPED,
            Source::Pairs(_) => CACHE_END / 2,
            _ => older,
        };
        // An odd stride sees both of two kinds of items that take turns.
        let stride = older.min(reach).div_ceil((size / 2).max(1)) | 1;
        Ok([(self.every(stride, older.min(reach))?, older), (newest, count)])
    }

    fn every(&self, stride: usize, end: usize) -> PyResult<Vec<Entry<'py>>> {
        let indices = (0..end).step_by(stride);
        match &self.source {
            Source::Dict(dict) => {
                let entries = indices.zip(dict.iter().step_by(stride));
                Ok(entries.map(|(index, (key, value))| Entry { index, key: Some(key), value }).collect())
            }
            Source::Ends(forward, _) => Self::numbered(indices, forward.try_iter()?.step_by(stride)),
            _ => indices.map(|index| self.at(index)).collect(),
        }
    }

    /// The last comes first.
    fn last(&self, count: usize) -> PyResult<Vec<Entry<'py>>> {
        let indices = (0..self.length).rev().take(count);
        match &self.source {
            Source::Dict(dict) => {
                let items = dict.py().get_type::<PyDict>().call_method1("items", (dict,))?;
                let entry = |(index, pair): (usize, PyResult<Object<'py>>)| {
                    pair?.extract().map(|(key, value)| Entry { index, key: Some(key), value })
                };
                indices.zip(items.call_method0("__reversed__")?.try_iter()?).map(entry).collect()
            }
            Source::Ends(_, Some(backward)) => Self::numbered(indices, backward.try_iter()?),
            Source::Ends(_, None) => Ok(Vec::new()),
            _ => indices.map(|index| self.at(index)).collect(),
        }
    }

    fn numbered(
        indices: impl Iterator<Item = usize>,
        values: impl Iterator<Item = PyResult<Object<'py>>>,
    ) -> PyResult<Vec<Entry<'py>>> {
        indices.zip(values).map(|(index, value)| Ok(Entry { index, key: None, value: value? })).collect()
    }

    fn at(&self, index: usize) -> PyResult<Entry<'py>> {
        let (key, value) = match &self.source {
            Source::List(list) => (None, list.get_item(index)?),
            Source::Tuple(tuple) => (None, tuple.get_item(index)?),
            Source::Flat(flat) => (None, flat.get_item(index)?),
            Source::Pairs(pairs) => {
                let at = if 2 * index < CACHE_END {
                    2 * index
                } else {
                    pairs.len().saturating_sub(2 * (self.length - index))
                };
                (
                    pairs.get(at).cloned(),
                    pairs.get(at + 1).ok_or_else(|| PyIndexError::new_err(index))?.clone(),
                )
            }
            Source::Dict(_) | Source::Ends(..) => unreachable!("these are iterated"),
        };
        Ok(Entry { index, key, value })
    }
}
