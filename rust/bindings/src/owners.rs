//! Descriptions of the tensors that own blocks, converted once and used in step after step.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memprof_recorder::Tag;
use pyo3::prelude::*;

use crate::recorder::parse;

#[pyclass(frozen)]
pub struct Owner(pub Tag);

#[pymethods]
impl Owner {
    #[new]
    fn new(
        category: &str,
        name: String,
        module: Option<String>,
        shape: Option<Vec<i64>>,
        dtype: Option<String>,
    ) -> PyResult<Self> {
        Ok(Self(Tag::new(memprof_recorder::Owner { category: parse(category)?, name, module, shape, dtype })))
    }
}

#[pyclass]
#[derive(Clone)]
pub struct OwnerList(pub Arc<[Option<Tag>]>);

impl OwnerList {
    /// Whether each address has an owner at its index.
    pub fn cover(&self, addresses: &[Option<usize>]) -> bool {
        let has_owner = |index| self.0.get(index).is_some_and(Option::is_some);
        addresses.iter().enumerate().all(|(index, address)| address.is_none() || has_owner(index))
    }

    pub fn paired_with(&self, addresses: &[Option<usize>]) -> Vec<(usize, &Tag)> {
        addresses
            .iter()
            .zip(self.0.iter())
            .filter_map(|(address, owner)| address.zip(owner.as_ref()))
            .collect()
    }
}

#[pymethods]
impl OwnerList {
    #[new]
    fn new(owners: Vec<Option<Bound<'_, Owner>>>) -> Self {
        Self(owners.iter().map(|owner| Some(owner.as_ref()?.get().0.clone())).collect())
    }

    fn set(&mut self, index: usize, owner: Option<&Owner>) {
        if let Some(slot) = Arc::make_mut(&mut self.0).get_mut(index) {
            *slot = owner.map(|owner| owner.0.clone());
        }
    }

    fn missing(&self, addresses: Vec<Option<usize>>) -> Vec<usize> {
        let pairs = addresses.iter().zip(self.0.iter()).enumerate();
        pairs
            .filter(|(_, (address, owner))| address.is_some() && owner.is_none())
            .map(|(index, _)| index)
            .collect()
    }
}

/// Whether tagging some kind of tensor by its address has ever failed.
#[pyclass(frozen)]
#[derive(Clone, Default)]
pub struct TagHistory(Arc<AtomicBool>);

impl TagHistory {
    pub fn is_flawless(&self) -> bool {
        !self.0.load(Ordering::Relaxed)
    }

    /// Returns `worked`.
    pub fn note(&self, worked: bool) -> bool {
        self.0.fetch_or(!worked, Ordering::Relaxed);
        worked
    }
}

#[pymethods]
impl TagHistory {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}
