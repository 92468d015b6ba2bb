//! Weighs what the job's variables and the libraries' globals hold, and names the heavy parts.

use pyo3::prelude::*;

use crate::class::{Kind, Node, Role};
use crate::contents::Contents;
use crate::garbage::{Garbage, OBJECTS_A_GENERATION};
use crate::links::{ANY, IN_CACHE, Link};
use crate::paths::{Path, PathId, Paths};
use crate::roots::{OwnCode, Scopes, Variables};
use crate::sizes::SizeEstimator;
use crate::walk::{Visitor, Walk};
use crate::weight::Weight;
use crate::{Object, address, raw};

/// The result has no more parts than this. The shallowest are kept.
const MAX_PARTS: usize = 10_000;

#[derive(FromPyObject)]
pub struct CensusOptions {
    pub seconds: f64,
    /// A part that reaches none of these figures of [`Weight`] is not named.
    pub notable: [f64; 6],
    /// Whether the libraries' globals and the garbage are weighed too.
    pub whole_process: bool,
    /// Whether the pages that another process has too are left out.
    pub exclusive: bool,
    pub digests: bool,
}

/// The objects at one path. There are several where it runs through a short list.
#[derive(IntoPyObject)]
pub struct Part {
    /// The root's name, and then each link.
    pub steps: Vec<String>,
    /// As a report shows it.
    pub path: String,
    pub in_library: bool,
    /// The figures of their [`Weight`], with all that lies behind them.
    pub weight: [f64; 6],
    pub digest: u32,
    pub length: Option<usize>,
    pub max_length: Option<usize>,
    /// What its arrays and tensors would take once all of them had been written to.
    pub buffer_bytes: u64,
    /// Whether it is a module or a parameter.
    pub is_model: bool,
    /// The address of its first object.
    pub key: usize,
}

#[derive(IntoPyObject)]
pub struct Census {
    /// Each comes after its parent.
    pub parts: Vec<Part>,
    /// What waits for Python's collector, and whether that is much of all that was looked at.
    pub garbage: ([f64; 6], bool),
    pub had_time: bool,
    pub is_complete: bool,
}

impl Census {
    /// It starts from the `roots`, in order. `block_bytes` gives the size of torch's block at an address.
    pub fn take<'py>(
        py: Python<'py>,
        roots: Variables<'py>,
        code: &OwnCode,
        options: &CensusOptions,
        block_bytes: &dyn Fn(usize) -> Option<i64>,
    ) -> PyResult<Self> {
        let (mut walk, mut tally) = (Walk::new(py, options.seconds)?, Tally::new(options, block_bytes));
        let mut scopes = Scopes::new(py, code, &mut walk)?;
        let given = roots.into_iter().filter(|(_, root)| walk.mark_seen(root)).map(|root| vec![root]);
        for root in given.collect::<Vec<_>>() {
            tally.weigh(&mut walk, root, 0.5)?;
        }
        for mut variables in std::mem::take(&mut scopes.own) {
            variables.retain(|(_, value)| walk.mark_seen(value));
            tally.weigh(&mut walk, variables, 0.6)?;
        }
        let (first_in_library, mut garbage) = (tally.paths.all().count(), ([0.0; 6], false));
        if options.whole_process {
            tally.in_libraries = true;
            let globals = scopes.library_globals(&mut walk)?;
            tally.weigh(&mut walk, globals, 0.9)?;
            garbage = tally.weigh_garbage(py, &mut walk)?;
        }
        let (had_time, is_complete) = (!walk.deadline.was_missed, !walk.was_cut_short());
        Ok(Self { parts: tally.into_parts(first_in_library), garbage, had_time, is_complete })
    }
}

#[derive(Clone, Default)]
struct Totals {
    weight: Weight,
    length: Option<u32>,
    max_length: Option<u32>,
    buffer_bytes: u64,
    is_cache: bool,
    is_model: bool,
    key: usize,
}

#[derive(Clone, Copy)]
struct Position {
    path: Path,
    /// The object is the one that the path names, and not a part of that.
    is_named: bool,
    /// The share of it that counts here. The views of one buffer each get an equal part of it.
    share: f32,
    /// It lies behind an item or a view's base that something else refers to as well.
    is_shared: bool,
}

/// Adds up the weights by path.
struct Tally<'a, 'py> {
    options: &'a CensusOptions,
    sizes: SizeEstimator<'a, 'py>,
    in_libraries: bool,
    paths: Paths,
    totals: Vec<Totals>,
}

impl<'py> Visitor<'py> for Tally<'_, 'py> {
    type Place = Position;

    fn follow(&mut self, from: Position, link: &Link<'py>, to: &Node<'py>, is_new: bool) -> Option<Position> {
        // Each view counts its share of a buffer, which is an object that refers to no other.
        let is_a_buffer = from.share < 1.0 && (to.is_tensor() || !raw::is_tracked(&to.object));
        if !is_new && !is_a_buffer {
            return None;
        }
        if from.share < 1.0 || from.path.is_closed || matches!(link, Link::Cached) {
            return Some(Position { path: Path { is_closed: true, ..from.path }, is_named: false, ..from });
        }
        let path = self.paths.extend(from.path, link, false);
        let is_the_head_of_a_chain = path.is_closed && path.id.index() <= from.path.id.index();
        Some(Position { path, is_named: !matches!(link, Link::Key) && !is_the_head_of_a_chain, ..from })
    }

    fn visit(
        &mut self,
        node: &Node<'py>,
        contents: Option<&Contents<'py>>,
        place: Position,
    ) -> PyResult<(Option<Position>, Weight)> {
        let (class, mut inside, mut weight) = (&node.class, place, Weight::default());
        // One reference is the walk's own.
        inside.is_shared |= !place.is_named && raw::reference_count(&node.object) > 2;
        let (own, buffer_bytes) = self.sizes.weigh(node).unwrap_or_default();
        weight.add(
            Weight { unshared: if inside.is_shared { 0.0 } else { own.host }, ..own },
            place.share.into(),
        );
        if class.kind == Kind::Array
            && let base = node.read("base")?
            && !base.is_none()
            && contents.is_none()
        {
            let views = (raw::reference_count(&base) - 1).max(1) as f32;
            inside.share = (place.share / views).min(1.0_f32.next_down());
        }
        inside.path.is_closed |= class.role == Role::Value
            || (class.kind != Kind::Cache && contents.is_some_and(|contents| contents.is_sampled));
        if place.is_named {
            let totals = self.totals(place.path.id);
            let small = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
            if let Some(contents) = contents.filter(|_| class.kind != Kind::Array) {
                totals.length = Some(totals.length.unwrap_or(0).saturating_add(small(contents.length)));
                totals.max_length = contents.max_length.map(small);
            }
            totals.buffer_bytes += buffer_bytes;
            totals.is_cache |= class.kind == Kind::Cache;
            totals.is_model |= class.kind == Kind::Module || class.role == Role::Parameter;
            totals.key = if totals.key == 0 { address(&node.object) } else { totals.key };
        }
        Ok((Some(inside), weight))
    }

    fn weigh_atom(&mut self, atom: &Node<'py>, in_series: bool) -> Weight {
        self.sizes.weigh_atom(atom, in_series, self.in_libraries)
    }

    fn add(&mut self, place: Position, weight: Weight) {
        self.totals(place.path.id).weight.add(weight, 1.0);
    }
}

impl<'a, 'py> Tally<'a, 'py> {
    fn new(options: &'a CensusOptions, block_bytes: &'a dyn Fn(usize) -> Option<i64>) -> Self {
        let sizes = SizeEstimator::new(block_bytes, options.exclusive, options.digests);
        Self { options, sizes, in_libraries: false, paths: Paths::default(), totals: Vec::new() }
    }

    fn totals(&mut self, path: PathId) -> &mut Totals {
        self.totals.resize(self.totals.len().max(path.index() + 1), Totals::default());
        &mut self.totals[path.index()]
    }

    fn weigh(&mut self, walk: &mut Walk<'py>, roots: Variables<'py>, part: f64) -> PyResult<()> {
        let root = |(name, value): (String, Object<'py>)| {
            Ok((
                walk.classes.node(value)?,
                Position { path: self.paths.root(&name), is_named: true, share: 1.0, is_shared: false },
            ))
        };
        let roots = roots.into_iter().map(root).collect::<PyResult<_>>()?;
        walk.explore(roots, part, self);
        Ok(())
    }

    fn weigh_garbage(&mut self, py: Python<'py>, walk: &mut Walk<'py>) -> PyResult<([f64; 6], bool)> {
        walk.deadline.share(0.7);
        let garbage: Vec<_> = Garbage::find(py, Vec::new(), &mut walk.deadline)?.objects().cloned().collect();
        let (is_plentiful, path) = (garbage.len() * 3 >= OBJECTS_A_GENERATION, self.paths.root(""));
        let place = Position {
            path: Path { is_closed: true, ..path },
            is_named: false,
            share: 1.0,
            is_shared: false,
        };
        let root = |object| walk.mark_seen(&object).then(|| Ok((walk.classes.node(object)?, place)));
        let roots = garbage.into_iter().filter_map(root).collect::<PyResult<_>>()?;
        walk.explore(roots, 1.0, self);
        Ok((std::mem::take(&mut self.totals(path.id).weight).figures(), is_plentiful))
    }

    fn into_parts(mut self, first_in_library: usize) -> Vec<Part> {
        for path in self.paths.all().rev() {
            let weight = self.totals(path).weight;
            if let Some(parent) = self.paths.parent(path) {
                self.totals(parent).weight.add(weight, 1.0);
            }
        }
        let is_notable = |path: &PathId| {
            let figures = self.totals[path.index()].weight.figures();
            figures.into_iter().zip(self.options.notable).any(|(figure, least)| figure >= least)
        };
        let part = |path: PathId| {
            let (totals, steps) = (&self.totals[path.index()], self.paths.steps(path));
            let [cache, items] = [(totals.is_cache, IN_CACHE), (totals.length.is_some(), ANY)];
            Part {
                path: [cache, items]
                    .into_iter()
                    .filter(|(has, _)| *has)
                    .fold(steps.concat(), |text, (_, end)| text + end),
                steps,
                in_library: path.index() >= first_in_library,
                weight: totals.weight.figures(),
                digest: totals.weight.digest,
                length: totals.length.map(|count| count as usize),
                max_length: totals.max_length.map(|count| count as usize),
                buffer_bytes: totals.buffer_bytes,
                is_model: totals.is_model,
                key: totals.key,
            }
        };
        let mut notable: Vec<_> = self.paths.all().filter(is_notable).collect();
        notable.sort_by_cached_key(|path| self.paths.ancestors(*path).count());
        notable.into_iter().take(MAX_PARTS).map(part).collect()
    }
}
