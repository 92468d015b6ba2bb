//! The model of torch's CUDA allocator, so that tests can compare it with the real one on a machine that has
//! a GPU and the wheel, but no Rust toolchain. The package itself does not call it.

use memprof_allocator::{Allocator, Block, Segment, Ties};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Address, size and stream; small; expandable; the pool's id.
type SegmentRow = ((u64, u64, u64), bool, bool, (u64, u64));

fn value_error(error: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{error}"))
}

#[pyclass]
pub struct AllocatorModel(Allocator);

#[pymethods]
impl AllocatorModel {
    #[new]
    fn new(settings: &str, torch_version: (u32, u32), cap: Option<u64>) -> PyResult<Self> {
        let ties = Ties::of_torch(torch_version.0, torch_version.1);
        Ok(Self(Allocator::new(settings.parse().map_err(value_error)?, ties, cap)))
    }

    fn restore(&mut self, segments: Vec<SegmentRow>, live: Vec<(u64, u64)>) -> PyResult<()> {
        let segments = segments.into_iter().map(|((address, bytes, stream), small, expandable, pool)| {
            Segment { address, bytes, stream, small, expandable, private_pool: Some(pool) }
        });
        let live = live.into_iter().map(|(address, bytes)| Block { address, bytes });
        self.0.restore(&segments.collect::<Vec<_>>(), &live.collect::<Vec<_>>()).map_err(value_error)
    }

    fn allocate(&mut self, requested: u64, stream: u64, address: Option<u64>) -> Option<(u64, u64)> {
        let block = match address {
            Some(address) => self.0.allocate_at(requested, stream, address),
            None => self.0.allocate(requested, stream),
        };
        block.ok().map(|block| (block.address, block.bytes))
    }

    fn free(&mut self, address: u64) {
        self.0.free(address);
    }

    fn empty_cache(&mut self) {
        self.0.empty_cache();
    }

    fn totals(&self) -> (u64, u64, u64, u64) {
        (self.0.allocated(), self.0.reserved(), self.0.peak_allocated(), self.0.peak_reserved())
    }
}
