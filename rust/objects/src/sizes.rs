//! Says what one object weighs, without what it refers to.

use std::hash::{BuildHasher, BuildHasherDefault};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyString};
use rustc_hash::{FxHashSet, FxHasher};

use crate::class::{Kind, Node, Role};
use crate::pages::Pages;
use crate::raw;
use crate::tensors::Graphs;
use crate::weight::Weight;

/// A tensor's C++ objects and its smallest block, going by a list of a million scalars.
const TENSOR_BYTES: f64 = 450.0;
/// How many nodes of autograd graphs are followed in one census.
const MAX_NODES: usize = 20_000;
/// An aligned integer in this range is most likely a pointer, as ctypes gives for `malloc` or `cudaMalloc`.
const ADDRESSES: std::ops::Range<u64> = 1 << 44..1 << 48;

pub struct SizeEstimator<'a, 'py> {
    block_bytes: &'a dyn Fn(usize) -> Option<i64>,
    exclusive: bool,
    digests: bool,
    /// Those that have been counted.
    storages: FxHashSet<usize>,
    graphs: Graphs<'py>,
    pages: Pages,
}

impl<'a, 'py> SizeEstimator<'a, 'py> {
    pub fn new(block_bytes: &'a dyn Fn(usize) -> Option<i64>, exclusive: bool, digests: bool) -> Self {
        let (storages, graphs, pages) = Default::default();
        Self { block_bytes, exclusive, digests, storages, graphs, pages }
    }

    /// A number or a short text is divided among all that refer to it, so a shared one weighs next to nothing.
    pub fn weigh_atom(&self, atom: &Node<'py>, in_series: bool, in_libraries: bool) -> Weight {
        let is_integer = atom.object.is_exact_instance_of::<PyInt>();
        let is_pointer = |number: u64| ADDRESSES.contains(&number) && number.is_multiple_of(16);
        let counts = is_integer && (in_series || !in_libraries);
        let natives = f64::from(counts && atom.object.extract().is_ok_and(is_pointer));
        let mut weight = Weight { natives, ..Weight::default() };
        if in_series {
            let users = (raw::reference_count(&atom.object) - 1).max(1) as f64;
            (weight.host, weight.digest) =
                (atom.class.bytes_of(&atom.object) as f64 / users, self.digest(atom));
            weight.unshared = weight.host;
        }
        weight
    }

    /// An object's own weight, and the size of its buffer if it is an array or a tensor.
    pub fn weigh(&mut self, node: &Node<'py>) -> PyResult<(Weight, u64)> {
        let mut weight = Weight { host: node.class.bytes_of(&node.object) as f64, ..Weight::default() };
        let size = |name| node.read(name)?.extract::<u64>();
        match node.class.kind {
            Kind::Array => {
                let (start, size) = (raw::array_address(&node.object) as u64, size("nbytes")?);
                // The size that NumPy gives includes the buffer, if the array owns it.
                if weight.host >= size as f64 && node.read("base")?.is_none() {
                    weight.host +=
                        self.pages.resident_bytes(start, size, self.exclusive) as f64 - size as f64;
                    let has_pointers = node.read("dtype")?.getattr("hasobject")?.is_truthy()?;
                    weight.digest = if has_pointers { 0 } else { self.digest_at(start, size) };
                }
                return Ok((weight, size));
            }
            Kind::Tensor | Kind::WrapperTensor => {
                weight.host += TENSOR_BYTES;
                weight.nodes = node.graph().map_or(0, |top| self.graphs.span(&top, MAX_NODES)) as f64;
                if node.class.kind == Kind::Tensor
                    && node.is_on_the_cpu()?
                    && self.add_storage(node, &mut weight).is_ok()
                {
                    return Ok((weight, size("nbytes")?));
                }
            }
            // It does not give its size, which is at least one byte for each character up to its position.
            Kind::StringIo => weight.host += size("tell")? as f64,
            Kind::CupyArray => weight.device = size("nbytes")? as f64,
            Kind::Text => weight.digest = self.digest(node),
            _ => weight.natives = f64::from(node.class.is_native),
        }
        Ok((weight, 0))
    }

    fn add_storage(&mut self, tensor: &Node<'py>, weight: &mut Weight) -> PyResult<()> {
        let Some(start) = tensor.storage_address()?.filter(|start| self.storages.insert(*start)) else {
            return Ok(());
        };
        match (self.block_bytes)(start) {
            Some(_) if tensor.class.role == Role::Parameter => {}
            Some(size) => {
                (weight.tensors, weight.digest) =
                    (size as f64, self.digest_at(start as u64, size.unsigned_abs()));
            }
            None => {
                let (size, false) = tensor.storage_size()? else { return Ok(()) };
                weight.host += self.pages.resident_bytes(start as u64, size, self.exclusive) as f64;
                weight.digest = self.digest_at(start as u64, size);
            }
        }
        Ok(())
    }

    #[allow(clippy::cast_possible_truncation, reason = "it is a hash")]
    fn digest_at(&self, start: u64, size: u64) -> u32 {
        if self.digests { self.pages.digest(start, size) as u32 } else { 0 }
    }

    /// Of a number or a text. Python's own hash of a text differs between processes.
    #[allow(clippy::cast_possible_truncation, reason = "it is a hash")]
    fn digest(&self, atom: &Node<'py>) -> u32 {
        let hash = |bytes: &[u8]| {
            let spread: Vec<_> = bytes.iter().step_by(bytes.len() / 64 + 1).collect();
            BuildHasherDefault::<FxHasher>::default().hash_one(spread) as u32
        };
        match (atom.object.cast::<PyBytes>(), atom.object.cast_exact::<PyString>()) {
            _ if !self.digests => 0,
            (Ok(bytes), _) => hash(bytes.as_bytes()),
            // Encoding all of a long text would copy it.
            (_, Ok(text)) => {
                let start = text.get_item(pyo3::types::PySlice::new(text.py(), 0, 1024, 1));
                start.and_then(|start| start.extract::<String>()).map_or(0, |start| hash(start.as_bytes()))
            }
            _ => atom
                .read("__float__")
                .and_then(|number| number.extract())
                .map_or(0, |number: f64| hash(&number.to_ne_bytes())),
        }
    }
}
