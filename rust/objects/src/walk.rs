//! The walk: breadth first from some roots, so that the shortest way to an object names it.
//!
//! It is bounded by counts of objects, so two walks of the same objects see the same ones, and what one
//! vast structure takes is not taken from its neighbours. The deadline is for a slow machine. A long
//! container, a series, is sampled once the objects that have names have been seen. A branch is all that lies
//! behind one attribute or item of a root. An atom is a number or a short text.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use rustix::time::{ClockId, clock_gettime};

use crate::class::{Classes, Kind, Node};
use crate::contents::Contents;
use crate::links::{self, Link, Links};
use crate::raw::CollectorOff;
use crate::weight::Weight;
use crate::{Object, address};

/// All of a walk meets no more objects than this, which bounds its memory.
const MAX_OBJECTS: usize = 500_000;
pub const MAX_BYTES: usize = 96 << 20;
/// One call of [`Walk::explore`] follows this many references by name, and as many in series.
const REFERENCES: usize = 300_000;
/// Of those, this many may lie behind one attribute or item of a root, and this many in one series.
const REFERENCES_A_BRANCH: usize = 60_000;
const REFERENCES_A_SERIES: usize = 1 << 15;
/// A series gets this many in a library, where there are thousands, and at least this many.
const REFERENCES_IN_A_LIBRARY: usize = 512;
const FEW_REFERENCES: usize = 64;
/// How many items of a series are visited, if there is room for their references.
const SAMPLE: usize = 2048;
/// However large its items are, each half of a series' sample has this many.
const LEAST_ITEMS: usize = 3;
/// Series inside series are followed this deep.
const MAX_NESTING: usize = 6;
/// Outside a series, a shorter text is not worth a path.
const LONG_TEXT: usize = 4096;
const OBJECTS_BETWEEN_CLOCKS: usize = 256;
/// 2^64 over the golden ratio. Sorting indices by their products with it spreads any first few of them evenly.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// It goes by the thread's processor time, so that a busy machine does not change what a search finds.
pub struct Deadline {
    end: Duration,
    /// The end of the running stage's share.
    stage_end: Duration,
    calls: usize,
    is_late: bool,
    /// Whether any stage was cut short.
    pub was_missed: bool,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Deadline {
    pub fn new(seconds: f64) -> Self {
        let end = Duration::try_from_secs_f64(seconds).map_or(Duration::MAX, |time| thread_time() + time);
        Self { end, stage_end: end, calls: 0, is_late: false, was_missed: false }
    }

    /// The next stage may take this part of the time that is left, so that one cannot take it all.
    pub fn share(&mut self, part: f64) {
        if self.end < Duration::MAX {
            let now = thread_time();
            (self.stage_end, self.is_late) = (now + self.end.saturating_sub(now).mul_f64(part), false);
        }
    }

    pub fn has_passed(&mut self) -> bool {
        self.calls += 1;
        if !self.is_late && self.calls >= OBJECTS_BETWEEN_CLOCKS {
            self.calls = 0;
            self.is_late = thread_time() >= self.stage_end;
            self.was_missed |= self.is_late;
        }
        self.is_late
    }
}

/// What a search does with the objects that the walk comes to.
pub trait Visitor<'py> {
    /// What it knows of the way to an object.
    type Place: Copy;
    /// Whether it wants a long container's first items, in order, and not a sample.
    const READS_IN_ORDER: bool = false;

    /// Where a link leads, or None if it is not to be followed. An object `is_new` only once in a walk.
    fn follow(
        &mut self,
        from: Self::Place,
        link: &Link<'py>,
        to: &Node<'py>,
        is_new: bool,
    ) -> Option<Self::Place>;

    /// Returns the place from which the object's links start, if they are to be followed, and its own weight.
    fn visit(
        &mut self,
        node: &Node<'py>,
        contents: Option<&Contents<'py>>,
        place: Self::Place,
    ) -> PyResult<(Option<Self::Place>, Weight)>;

    /// The weight of a number or a short text, which is not visited.
    fn weigh_atom(&mut self, _atom: &Node<'py>, _in_series: bool) -> Weight {
        Weight::default()
    }

    /// Takes an object's weight, or the estimate for all the items of a series.
    fn add(&mut self, _place: Self::Place, _weight: Weight) {}
}

pub struct Walk<'py> {
    pub classes: Rc<Classes<'py>>,
    pub deadline: Deadline,
    /// From now on it goes through the libraries' globals.
    pub in_libraries: bool,
    pub references_a_branch: usize,
    /// The addresses of the objects. None is released while the walk lasts.
    seen: FxHashSet<usize>,
    followed: usize,
    /// The objects whose links were not all followed.
    truncated: usize,
    _collector: CollectorOff<'py>,
}

/// An object that waits for its visit, with its place and the number of its branch.
type Waiting<'py, Place> = (Node<'py>, Place, Option<usize>);

impl<'py> Walk<'py> {
    pub fn new(py: Python<'py>, seconds: f64) -> PyResult<Self> {
        Ok(Self {
            classes: Rc::new(Classes::new(py)?),
            deadline: Deadline::new(seconds),
            seen: FxHashSet::default(),
            in_libraries: false,
            references_a_branch: REFERENCES_A_BRANCH,
            followed: 0,
            truncated: 0,
            _collector: CollectorOff::new(py),
        })
    }

    /// Keeps the walk from reaching the object by way of another. Returns whether it was new.
    pub fn mark_seen(&mut self, object: &Object<'py>) -> bool {
        self.seen.insert(address(object))
    }

    pub fn has_seen(&self, address: usize) -> bool {
        self.seen.contains(&address)
    }

    /// Whether it has left out anything but the items of series.
    pub fn was_cut_short(&self) -> bool {
        self.truncated > 0 || self.deadline.was_missed
    }

    /// Visits the roots, which the caller has marked as seen, and what they lead to. It may take this `part` of the
    /// time that is left.
    pub fn explore<V: Visitor<'py>>(
        &mut self,
        roots: Vec<(Node<'py>, V::Place)>,
        part: f64,
        visitor: &mut V,
    ) {
        let roots = roots.into_iter().filter(|(node, _)| !is_atom(node) && node.class.kind != Kind::Inert);
        self.search(roots.map(|(node, place)| (node, place, None)).collect(), REFERENCES, (0, part), visitor);
    }

    /// Returns the weight of all that it met. Inside a series, the `nesting` is above 0.
    fn search<V: Visitor<'py>>(
        &mut self,
        mut queue: VecDeque<Waiting<'py, V::Place>>,
        room: usize,
        (nesting, part): (usize, f64),
        visitor: &mut V,
    ) -> Weight {
        let (mut total, mut series, mut links) = (Weight::default(), Vec::new(), Links::new());
        let (mut end, mut branches) = (self.followed + room, Vec::<usize>::new());
        if nesting == 0 {
            self.deadline.share(part * 0.85);
        }
        while let Some((node, place, branch)) = queue.pop_front().filter(|_| !self.deadline.has_passed()) {
            // An object of a class that is written in C can refuse anything, and then has nothing behind it.
            let mut contents = Contents::of(&node).unwrap_or_default();
            if let Some(contents) = &mut contents {
                contents.is_sampled &= !V::READS_IN_ORDER;
                self.deadline.calls += contents.length.min(OBJECTS_BETWEEN_CLOCKS);
            }
            let (inside, mut weight) = visitor.visit(&node, contents.as_ref(), place).unwrap_or_default();
            if let Some(inside) = inside {
                let most = self.references_a_branch.saturating_sub(branch.map_or(0, |at| branches[at]));
                let most = most.min(end.saturating_sub(self.followed));
                let _ = links::of_object(&node, contents.as_ref(), &self.classes, most + 1, &mut links);
                self.truncated += usize::from(links.len() > most);
                links.truncate(most);
                if let Some(at) = branch {
                    branches[at] += links.len();
                }
                let added = queue.len();
                weight.add(self.follow(&mut links, (inside, branch), nesting, &mut queue, visitor), 1.0);
                for (.., branch) in queue.range_mut(added..).filter(|_| nesting == 0 && branch.is_none()) {
                    *branch = Some(branches.len());
                    branches.push(0);
                }
                series.extend(
                    contents.filter(|contents| contents.is_sampled).map(|contents| (node, contents, inside)),
                );
            }
            total.add(weight, 1.0);
            if nesting == 0 {
                visitor.add(place, weight);
            }
        }
        drop(queue);
        if nesting == 0 {
            self.deadline.share(part * 0.85);
            end = self.followed + room;
        }
        for (node, contents, place) in series {
            let left = end.saturating_sub(self.followed);
            if left == 0 || nesting == MAX_NESTING || self.deadline.has_passed() {
                self.truncated += 1;
                break;
            }
            // The nearest get the most. Rounding keeps the sample the same in two censuses, which are compared.
            let room = (left / 4).next_power_of_two();
            let room = room.clamp(
                FEW_REFERENCES,
                if self.in_libraries { REFERENCES_IN_A_LIBRARY } else { REFERENCES_A_SERIES },
            );
            let weight = self.sample((&node, contents, place), room, nesting + 1, visitor);
            total.add(weight, 1.0);
            if nesting == 0 {
                visitor.add(place, weight);
            }
        }
        total
    }

    /// Queues what the `links` lead to, and returns the weight of the atoms among it.
    fn follow<V: Visitor<'py>>(
        &mut self,
        links: &mut Links<'py>,
        (from, branch): (V::Place, Option<usize>),
        nesting: usize,
        queue: &mut VecDeque<Waiting<'py, V::Place>>,
        visitor: &mut V,
    ) -> Weight {
        let mut atoms = Weight::default();
        for (link, object) in links.drain(..) {
            self.followed += 1;
            if self.seen.len() >= MAX_OBJECTS || self.deadline.has_passed() {
                self.truncated += 1;
                break;
            }
            match self.classes.node(object) {
                Ok(node) if is_atom(&node) => atoms.add(visitor.weigh_atom(&node, nesting > 0), 1.0),
                // The libraries' functions are too many, and seldom hold data. Their classes are roots.
                Ok(node) if self.in_libraries && matches!(node.class.kind, Kind::Function | Kind::Class) => {}
                Ok(node) if node.class.kind != Kind::Inert => {
                    let is_new = !self.has_seen(address(&node.object));
                    if let Some(place) = visitor.follow(from, &link, &node, is_new) {
                        self.mark_seen(&node.object);
                        queue.push_back((node, place, branch));
                    }
                }
                _ => {}
            }
        }
        atoms
    }

    /// Visits some items of a series, and estimates the weight of all.
    fn sample<V: Visitor<'py>>(
        &mut self,
        (node, contents, place): (&Node<'py>, Contents<'py>, V::Place),
        room: usize,
        nesting: usize,
        visitor: &mut V,
    ) -> Weight {
        let (mut total, mut links, length) = (Weight::default(), Links::new(), contents.length);
        for (mut entries, population) in contents.sample(SAMPLE.min(room)).unwrap_or_default() {
            // In this order, the items are evenly spread wherever the room runs out.
            let first = entries.first().map_or(0, |entry| entry.index);
            entries.sort_by_key(|entry| (entry.index.abs_diff(first) as u64).wrapping_mul(GOLDEN));
            let (end, mut weights) = (self.followed + room / 2, Vec::new());
            for entry in entries {
                if (weights.len() >= LEAST_ITEMS && self.followed >= end) || self.deadline.has_passed() {
                    break;
                }
                let (truncated, mut queue) = (self.truncated, VecDeque::new());
                links::of_entry(entry, &node.class, length, &mut links);
                let mut weight = self.follow(&mut links, (place, None), nesting, &mut queue, visitor);
                weight.add(self.search(queue, room / 2 / LEAST_ITEMS, (nesting, 1.0), visitor), 1.0);
                weights.push((weight, std::mem::replace(&mut self.truncated, truncated) > truncated));
            }
            // What all items have in common is met through the first, so that one is not multiplied. Nor is a
            // vast one among small ones, such as a callback that leads to half of the program.
            let are_all_vast = weights.iter().all(|(_, is_vast)| *is_vast);
            let times = population.saturating_sub(1) as f64 / weights.len().saturating_sub(1).max(1) as f64;
            for (at, (weight, is_vast)) in weights.into_iter().enumerate() {
                total.add(weight, if at == 0 || is_vast != are_all_vast { 1.0 } else { times });
            }
        }
        total
    }
}

fn is_atom(node: &Node<'_>) -> bool {
    match node.class.kind {
        Kind::Number => true,
        Kind::Text => match node.object.cast::<pyo3::types::PyBytes>() {
            Ok(bytes) => bytes.as_bytes().len() < LONG_TEXT,
            Err(_) => node
                .class
                .read(&node.object, "__len__")
                .is_ok_and(|length| length.lt(LONG_TEXT).is_ok_and(|is| is)),
        },
        _ => false,
    }
}
