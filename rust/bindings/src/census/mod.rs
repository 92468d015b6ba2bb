//! Weighs all that some Python objects lead to, as a tree in which each object has one parent.
//!
//! It follows the references that Python's collector knows of, so none of the job's code runs. A long
//! container, a series, is weighed from a sample of its items, and is a leaf of the tree. What a class's
//! objects weigh is for `lightning_memprof/_tensors/holders/scales.py` to say.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

mod kinds;

use std::collections::hash_map::Entry;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use kinds::{Scale, is_address, is_small_atom, is_table_of_names, length};

/// The fields of `Weight` in scales.py. The first is bytes of the host, and the fourth native objects.
type Weight = [f64; 5];
const NATIVE_OBJECTS: usize = 3;
type Object<'py> = Bound<'py, PyAny>;
/// An object with its number in the tree, its parent's number, and the weight of all that is under it.
type Branch<'py> = (usize, Option<usize>, Object<'py>, Weight);

/// A container with more items than this is a series, unless it is a table of names.
const SHORT: usize = 16;
/// How many items are weighed of a series, and of one inside another or in a library.
const SAMPLES: usize = 256;
const FEW_SAMPLES: usize = 12;
/// A series' sample ends early after this many objects, as it does for a list of figures. It has at least
/// `LEAST_SAMPLES` items, each of which is cut off there.
const OBJECTS_A_SERIES: usize = 30_000;
const LEAST_SAMPLES: usize = 3;
/// Series inside series are followed this deep.
const MAX_NESTING: usize = 6;
const OBJECTS_BETWEEN_CLOCKS: usize = 4096;
/// Python's allocator and the C library's both round up to this.
const ALIGNMENT: u64 = 16;

struct Node {
    object: Py<PyAny>,
    parent: Option<usize>,
    weight: Weight,
}

/// It keeps each object that it has met, so that no address is reused, until it is dropped.
#[pyclass]
#[derive(Default)]
pub struct Census {
    tree: Vec<Node>,
    seen: FxHashSet<usize>,
    kept: Vec<Py<PyAny>>,
}

/// One call of [`Census::weigh`].
struct Pass<'a, 'py> {
    census: &'a mut Census,
    scales: FxHashMap<usize, Option<Rc<Scale<'py>>>>,
    /// A `Scales` of scales.py.
    rules: &'a Object<'py>,
    referents_of: Object<'py>,
    references_to: Object<'py>,
    in_libraries: bool,
    visits: usize,
    is_late: bool,
}

enum Opened<'py> {
    Parts(Weight, Vec<Object<'py>>),
    Series(Weight, usize),
}

#[pymethods]
impl Census {
    #[new]
    fn new(roots: Vec<Object<'_>>) -> Self {
        let mut census = Self::default();
        census.seen.extend(roots.iter().map(|root| root.as_ptr().addr()));
        census.kept.extend(roots.into_iter().map(Bound::unbind));
        census
    }

    fn weigh<'py>(
        &mut self,
        roots: Vec<Object<'py>>,
        rules: &Object<'py>,
        in_libraries: bool,
        least: Weight,
    ) -> PyResult<(Vec<Branch<'py>>, bool)> {
        let py = rules.py();
        self.seen.extend(roots.iter().map(|root| root.as_ptr().addr()));
        self.kept.extend(self.tree.drain(..).map(|node| node.object));
        let root = |root: Object<'_>| Node { object: root.unbind(), parent: None, weight: Weight::default() };
        self.tree.extend(roots.into_iter().map(root));
        let mut pass = Pass {
            census: self,
            scales: FxHashMap::default(),
            rules,
            referents_of: py.import("gc")?.getattr("get_referents")?,
            references_to: py.import("sys")?.getattr("getrefcount")?,
            in_libraries,
            visits: 0,
            is_late: false,
        };
        rules.call_method0("restart_clock")?;
        pass.run()?;
        let is_complete = !pass.is_late;
        // A child comes after its parent.
        for at in (0..self.tree.len()).rev() {
            if let Node { parent: Some(parent), weight, .. } = self.tree[at] {
                add(&mut self.tree[parent].weight, weight, 1.0);
            }
        }
        let is_heavy = |node: &Node| node.weight.iter().zip(least).any(|(weight, least)| *weight >= least);
        let heavy = self.tree.iter().enumerate().filter(|(_, node)| is_heavy(node));
        let heavy = heavy.map(|(at, node)| (at, node.parent, node.object.bind(py).clone(), node.weight));
        Ok((heavy.collect(), is_complete))
    }
}

fn add(sum: &mut Weight, part: Weight, times: f64) {
    sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += part * times);
}

impl<'py> Pass<'_, 'py> {
    /// Breadth first, so that the shortest way to an object names it. Series come last for the same reason.
    fn run(&mut self) -> PyResult<()> {
        let (py, mut series, mut at) = (self.rules.py(), Vec::new(), 0);
        while at < self.census.tree.len() && self.has_time()? {
            let Node { object, parent, .. } = &self.census.tree[at];
            let object = object.bind(py).clone();
            // A class counts where a variable or a module's global is it, and not in each of its instances.
            let has_classes = parent.is_none() && self.in_libraries;
            self.census.tree[at].weight = match self.open(&object, false)? {
                Opened::Series(weight, length) => {
                    series.push((at, object, length));
                    weight
                }
                Opened::Parts(mut weight, parts) => {
                    for part in parts {
                        weight[NATIVE_OBJECTS] +=
                            f64::from(u8::from(!self.in_libraries && is_address(&part)));
                        let counts = !is_small_atom(&part)
                            && self.scale(&part)?.is_some()
                            && (has_classes || !part.is_instance_of::<PyType>());
                        if counts && self.census.seen.insert(part.as_ptr().addr()) {
                            let (object, weight) = (part.unbind(), Weight::default());
                            self.census.tree.push(Node { object, parent: Some(at), weight });
                        }
                    }
                    weight
                }
            };
            at += 1;
        }
        // They are the likeliest holders, so they get their turn however long the rest has taken.
        let was_late = std::mem::take(&mut self.is_late);
        self.rules.call_method0("restart_clock")?;
        for (at, object, length) in series {
            let weight = self.weigh_series(&object, length, 0)?;
            add(&mut self.census.tree[at].weight, weight, 1.0);
        }
        self.is_late |= was_late;
        Ok(())
    }

    fn has_time(&mut self) -> PyResult<bool> {
        self.visits += 1;
        if self.visits.is_multiple_of(OBJECTS_BETWEEN_CLOCKS) {
            self.is_late |= self.rules.call_method0("is_late")?.is_truthy()?;
        }
        Ok(!self.is_late)
    }

    fn scale(&mut self, object: &Object<'py>) -> PyResult<Option<&Rc<Scale<'py>>>> {
        Ok(match self.scales.entry(object.get_type_ptr().addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let scale = self.rules.call_method1("of", (object.get_type(), self.in_libraries))?;
                new.insert(scale.extract::<Option<Scale<'py>>>()?.map(Rc::new))
            }
        }
        .as_ref())
    }

    /// The object's own weight, and what it refers to.
    fn open(&mut self, object: &Object<'py>, in_series: bool) -> PyResult<Opened<'py>> {
        let mut weight = Weight::default();
        let Some(scale) = self.scale(object)?.cloned() else { return Ok(Opened::Parts(weight, Vec::new())) };
        let length = length(object, &scale)?;
        // Outside a series there are too few short containers to matter.
        let matters = in_series || scale.length_of.is_none() || length > SHORT;
        if let Some(size_of) = scale.size_of.as_ref().filter(|_| matters) {
            // An object of a class that is written in C can refuse anything.
            let size = size_of.call1((object,)).and_then(|size| size.extract::<u64>()).unwrap_or(0);
            weight[0] = (size + scale.header_bytes).next_multiple_of(ALIGNMENT) as f64;
        }
        weight[NATIVE_OBJECTS] = f64::from(u8::from(scale.is_native));
        if let Some(inspect) = &scale.inspect {
            let (more, parts): (Weight, _) = inspect.call1((object,))?.extract()?;
            add(&mut weight, more, 1.0);
            return Ok(Opened::Parts(weight, parts));
        }
        if length > SHORT && !is_table_of_names(object, length) {
            return Ok(Opened::Series(weight, length));
        }
        if let Ok(table) = object.cast_exact::<PyDict>() {
            let mut parts: Vec<_> = table.values().iter().collect();
            parts.extend((in_series || length <= SHORT).then(|| table.keys()).into_iter().flatten());
            return Ok(Opened::Parts(weight, parts));
        }
        let parts = self.referents_of.call1((object,))?.cast_into::<PyList>()?;
        Ok(Opened::Parts(weight, parts.iter().collect()))
    }

    /// What all items have in common is met through the first, so that one is not multiplied.
    fn weigh_series(&mut self, series: &Object<'py>, length: usize, nesting: usize) -> PyResult<Weight> {
        let mut sum = Weight::default();
        if nesting >= MAX_NESTING || !self.has_time()? {
            return Ok(sum);
        }
        let wanted = if nesting > 0 || self.in_libraries { FEW_SAMPLES } else { SAMPLES };
        let items: Vec<Vec<Object<'py>>> = self.rules.call_method1("sample", (series, wanted))?.extract()?;
        let (started, mut weighed) = (self.visits, Vec::new());
        for item in items {
            if weighed.len() >= LEAST_SAMPLES && self.visits - started > OBJECTS_A_SERIES {
                break;
            }
            let before = self.visits;
            weighed.push((self.weigh_item(item, nesting)?, self.visits - before > OBJECTS_A_SERIES));
        }
        // Nor is a vast one among small ones, such as a callback that leads to half of the program.
        let are_all_vast = weighed.iter().all(|(_, is_vast)| *is_vast);
        let times = (length - 1) as f64 / weighed.len().saturating_sub(1).max(1) as f64;
        for (at, (weight, is_vast)) in weighed.into_iter().enumerate() {
            add(&mut sum, weight, if at == 0 || is_vast != are_all_vast { 1.0 } else { times });
        }
        Ok(sum)
    }

    fn weigh_item(&mut self, mut waiting: Vec<Object<'py>>, nesting: usize) -> PyResult<Weight> {
        let (mut sum, started) = (Weight::default(), self.visits);
        while let Some(object) = waiting.pop() {
            if !self.has_time()? || self.visits - started > OBJECTS_A_SERIES {
                break;
            }
            if is_small_atom(&object) {
                add(&mut sum, self.weigh_atom(&object)?, 1.0);
            } else if !object.is_instance_of::<PyType>() && self.census.seen.insert(object.as_ptr().addr()) {
                match self.open(&object, true)? {
                    Opened::Series(weight, length) => {
                        add(&mut sum, weight, 1.0);
                        add(&mut sum, self.weigh_series(&object, length, nesting + 1)?, 1.0);
                    }
                    Opened::Parts(weight, parts) => {
                        add(&mut sum, weight, 1.0);
                        waiting.extend(parts);
                    }
                }
                self.census.kept.push(object.unbind());
            }
        }
        Ok(sum)
    }

    /// A number or a short text is divided among all that refer to it, so a shared one weighs next to nothing.
    fn weigh_atom(&mut self, atom: &Object<'py>) -> PyResult<Weight> {
        let (Opened::Parts(mut weight, _) | Opened::Series(mut weight, _)) = self.open(atom, true)?;
        let ours: f64 = self.references_to.call1((PyList::empty(atom.py()).as_any(),))?.extract()?;
        let all: f64 = self.references_to.call1((atom,))?.extract()?;
        weight[0] /= (all - ours).max(1.0);
        weight[NATIVE_OBJECTS] = f64::from(u8::from(is_address(atom)));
        Ok(weight)
    }
}
