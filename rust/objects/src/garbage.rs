//! Finds the objects that wait for Python's cycle collector, without releasing them.
//!
//! It is the collector's own method, over some candidates: an object is in use if it has more references
//! than the candidates account for, or if one that is in use refers to it. Garbage that piles up was made
//! lately, so the candidates are the newest objects of each generation.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyType};
use rustc_hash::FxHashMap;

use crate::walk::Deadline;
use crate::{Object, address, raw};

/// Several times what the collector lets pass between two collections of the middle generation.
pub const OBJECTS_A_GENERATION: usize = 30_000;
/// A Trainer is a few hundred objects, and each of its model's modules a dozen.
const OBJECTS_BEHIND_SEEDS: usize = 60_000;
/// Further references of one object, and of all together, are not read. What they lead to counts as in use.
const REFERENCES_AN_OBJECT: usize = 10_000;
const MAX_REFERENCES: usize = 2_000_000;

#[derive(Default)]
pub struct Garbage<'py> {
    /// The candidates. It has exactly one reference to each.
    objects: Vec<Object<'py>>,
    positions: FxHashMap<usize, u32>,
    /// Each reference between two of them, as the positions of its source and its target, in order.
    references: Vec<(u32, u32)>,
    in_use: Vec<bool>,
    /// Whether all that the seeds lead to was among the candidates.
    pub is_whole: bool,
}

impl<'py> Garbage<'py> {
    /// The `seeds`, and what they lead to, are candidates however old they are. The caller must hold no
    /// reference to an object that may be garbage.
    #[allow(clippy::cast_possible_truncation, reason = "there are far fewer than 2^32 candidates")]
    pub fn find(py: Python<'py>, seeds: Vec<Object<'py>>, deadline: &mut Deadline) -> PyResult<Self> {
        let (mut found, mut read) = (Self::default(), 0);
        for seed in seeds {
            found.add(seed);
        }
        while read < found.objects.len()
            && found.objects.len() < OBJECTS_BEHIND_SEEDS
            && !deadline.has_passed()
        {
            let referents = raw::referents(&found.objects[read], REFERENCES_AN_OBJECT).into_iter();
            referents
                .filter(|each| raw::is_tracked(each) && !is_shared_code(each))
                .for_each(|each| found.add(each));
            read += 1;
        }
        found.is_whole = read == found.objects.len();
        for generation in raw::GENERATIONS {
            let end = found.objects.len() + OBJECTS_A_GENERATION;
            raw::each_tracked(py, generation, |object| {
                found.add(object);
                found.objects.len() < end && !deadline.has_passed()
            })?;
        }
        let mut outside: Vec<_> =
            found.objects.iter().map(|object| raw::reference_count(object) - 1).collect();
        for (source, object) in found.objects.iter().enumerate() {
            for referent in raw::referents(object, REFERENCES_AN_OBJECT) {
                deadline.has_passed();
                if let Some(&target) = found.positions.get(&address(&referent)) {
                    outside[target as usize] -= 1;
                    found.references.push((source as u32, target));
                }
            }
            if found.references.len() >= MAX_REFERENCES || deadline.has_passed() {
                found.is_whole = false;
                break;
            }
        }
        found.in_use = outside.into_iter().map(|count| count != 0).collect();
        let mut waiting: Vec<_> =
            (0..found.objects.len() as u32).filter(|at| found.in_use[*at as usize]).collect();
        while let Some(source) = waiting.pop() {
            let targets = targets(&found.references, source);
            waiting.extend(targets.filter(|at| !std::mem::replace(&mut found.in_use[*at as usize], true)));
        }
        Ok(found)
    }

    #[allow(clippy::cast_possible_truncation, reason = "as above")]
    fn add(&mut self, object: Object<'py>) {
        self.positions.entry(address(&object)).or_insert_with(|| {
            self.objects.push(object);
            self.objects.len() as u32 - 1
        });
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object<'py>> {
        self.objects.iter().zip(&self.in_use).filter(|(_, in_use)| !**in_use).map(|(object, _)| object)
    }

    pub fn has(&self, address: usize) -> bool {
        self.positions.get(&address).is_some_and(|at| !self.in_use[*at as usize])
    }

    /// Up to `most` of the objects that lead to this piece of garbage, the nearest first.
    pub fn behind(&self, object: &Object<'py>, most: usize) -> Vec<&Object<'py>> {
        let is_garbage = |(source, _): &&(u32, u32)| !self.in_use[*source as usize];
        let mut backwards: Vec<_> =
            self.references.iter().filter(is_garbage).map(|&(from, to)| (to, from)).collect();
        backwards.sort_unstable();
        let (mut found, mut read) = (Vec::from_iter(self.positions.get(&address(object)).copied()), 0);
        while read < found.len() {
            for source in targets(&backwards, found[read]) {
                if found.len() <= most && !found.contains(&source) {
                    found.push(source);
                }
            }
            read += 1;
        }
        found.into_iter().skip(1).map(|at| &self.objects[at as usize]).collect()
    }
}

fn targets(references: &[(u32, u32)], source: u32) -> impl Iterator<Item = u32> {
    let first = references.partition_point(|(from, _)| *from < source);
    references[first..].iter().take_while(move |(from, _)| *from == source).map(|(_, to)| *to)
}

/// A module, its globals, or a class that is not local to a function. These lead to all of the process.
fn is_shared_code(object: &Object<'_>) -> bool {
    if let Ok(table) = object.cast_exact::<PyDict>() {
        return table.contains("__spec__").unwrap_or(false);
    }
    if object.is_instance_of::<PyType>() {
        // This reads the name past the metaclass.
        let text = object.py().get_type::<PyType>().call_method1("__repr__", (object,));
        return !text.and_then(|text| text.contains("<locals>")).unwrap_or(false);
    }
    object.is_instance_of::<PyModule>()
}
