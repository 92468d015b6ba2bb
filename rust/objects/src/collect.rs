//! The small searches, which return the objects that were asked for and no others.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::class::{Classes, Kind, Node};
use crate::contents::Contents;
use crate::links::{self, Link, Links};
use crate::paths::{Path, Paths};
use crate::roots::{self, OwnCode, Scopes, Variables};
use crate::tensors::{Graphs, LEAF_NODE};
use crate::walk::{Visitor, Walk};
use crate::weight::Weight;
use crate::{Object, raw};

/// A batch is seldom nested deeper than this, or has more tensors in one place.
const MAX_DEPTH: u8 = 5;
const MAX_TENSORS: usize = 1024;
/// No more objects than this are looked at for their class, unless the search has no deadline. torch and
/// Lightning have 400,000.
const MAX_LISTED: usize = 2_000_000;

/// Keeps the objects that are `wanted`, along the links that it `follows`.
struct Collector<'py, Follows, Wanted> {
    follows: Follows,
    wanted: Wanted,
    paths: Paths,
    found: Vec<(Path, Node<'py>)>,
}

impl<'py, Follows, Wanted> Visitor<'py> for Collector<'py, Follows, Wanted>
where
    Follows: FnMut(&Link<'py>, &Node<'py>, u8) -> bool,
    Wanted: FnMut(&Node<'py>) -> bool,
{
    /// With the number of links from the root.
    type Place = (Path, u8);
    const READS_IN_ORDER: bool = true;

    fn follow(
        &mut self,
        (path, depth): (Path, u8),
        link: &Link<'py>,
        to: &Node<'py>,
        is_new: bool,
    ) -> Option<(Path, u8)> {
        let is_followed = (is_new || to.is_tensor()) && (self.follows)(link, to, depth);
        is_followed.then(|| (self.paths.extend(path, link, true), depth.saturating_add(1)))
    }

    fn visit(
        &mut self,
        node: &Node<'py>,
        _: Option<&Contents<'py>>,
        place: (Path, u8),
    ) -> PyResult<(Option<(Path, u8)>, Weight)> {
        let is_wanted = (self.wanted)(node);
        self.found.extend(is_wanted.then(|| (place.0, node.clone())));
        Ok(((!is_wanted).then_some(place), Weight::default()))
    }
}

/// Each object that is `wanted`, with its path. `follows` is given a link, its target and its depth.
pub fn collect<'py>(
    walk: &mut Walk<'py>,
    roots: Variables<'py>,
    follows: impl FnMut(&Link<'py>, &Node<'py>, u8) -> bool,
    wanted: impl FnMut(&Node<'py>) -> bool,
) -> PyResult<Vec<(String, Node<'py>)>> {
    let mut collector = Collector { follows, wanted, paths: Paths::default(), found: Vec::new() };
    let root = |(name, value): (String, Object<'py>)| {
        walk.mark_seen(&value).then(|| Ok((walk.classes.node(value)?, (collector.paths.root(&name), 0))))
    };
    let roots = roots.into_iter().filter_map(root).collect::<PyResult<_>>()?;
    walk.explore(roots, 1.0, &mut collector);
    Ok(collector.found.into_iter().map(|(path, node)| (collector.paths.text(path.id), node)).collect())
}

/// The tensors in a container, each with its path. With `objects`, attributes are followed too. If the root
/// is a module, its plain attributes are always followed.
pub fn tensor_nodes<'py>(root: Object<'py>, name: &str, objects: bool) -> PyResult<Vec<(String, Node<'py>)>> {
    let mut walk = Walk::new(root.py(), f64::INFINITY)?;
    let is_module = walk.classes.of(&root)?.kind == Kind::Module;
    walk.references_a_branch = MAX_TENSORS;
    let follows = |link: &Link<'py>, to: &Node<'py>, depth| {
        let is_data = match link {
            Link::Item { .. } => true,
            Link::Internal("") => matches!(to.class.kind, Kind::Dict | Kind::List),
            Link::Attribute(_) => objects || (is_module && depth == 0),
            _ => false,
        };
        let is_code = matches!(to.class.kind, Kind::Module | Kind::Class | Kind::Function | Kind::Method);
        is_data && !is_code && depth < MAX_DEPTH
    };
    collect(&mut walk, vec![(name.to_owned(), root)], follows, Node::is_tensor)
}

pub fn tensors_in<'py>(root: Object<'py>, name: &str, objects: bool) -> PyResult<Variables<'py>> {
    Ok(tensor_nodes(root, name, objects)?.into_iter().map(|(path, tensor)| (path, tensor.object)).collect())
}

/// The tensors of at least `least_bytes` that the `most` nodes nearest to the `losses` have saved, each with
/// its node's name.
pub fn saved_tensors(losses: Object<'_>, most: usize, least_bytes: u64) -> PyResult<Variables<'_>> {
    let (mut walk, mut found) = (Walk::new(losses.py(), f64::INFINITY)?, Variables::new());
    let tops = tensor_nodes(losses, "", false)?.into_iter().filter_map(|(_, loss)| Some((loss.graph()?, ())));
    let is_large = |tensor: &Node<'_>| {
        tensor.class.kind == Kind::Tensor
            && tensor.read("nbytes").and_then(|size| size.ge(least_bytes)).unwrap_or(false)
    };
    Graphs::default().follow(tops.collect(), most, (&walk.classes, &mut walk.deadline), |node, (), held| {
        for tensor in
            held.into_iter().flatten().filter(|tensor| is_large(tensor) && node.class.name != LEAF_NODE)
        {
            found.push((node.class.name.clone(), tensor.object));
        }
    });
    Ok(found)
}

/// Gives `visit` the objects that the collector tracks, newest first. Returns whether it came to all.
pub fn each_object<'py>(
    py: Python<'py>,
    walk: &mut Walk<'py>,
    most: usize,
    mut visit: impl FnMut(&Classes<'py>, Object<'py>),
) -> PyResult<bool> {
    let (mut listed, mut is_whole) = (0, true);
    for generation in raw::GENERATIONS {
        raw::each_tracked(py, generation, |object| {
            listed += 1;
            is_whole &= listed <= most && !walk.deadline.has_passed();
            if is_whole {
                visit(&walk.classes, object);
            }
            is_whole
        })?;
    }
    Ok(is_whole)
}

/// The instances of a class, oldest first, and whether those are all. With a `limit`, which is some seconds and
/// the job's code, a large heap is searched only for new instances and those that a variable leads to.
pub fn instances_of<'py>(
    class: &Object<'py>,
    limit: Option<(f64, OwnCode)>,
) -> PyResult<(Vec<Object<'py>>, bool)> {
    let (py, (seconds, most)) = (
        class.py(),
        limit.as_ref().map_or((f64::INFINITY, usize::MAX), |(seconds, _)| (*seconds, MAX_LISTED)),
    );
    let (mut walk, mut verdicts, mut found) = (Walk::new(py, seconds)?, FxHashMap::default(), Vec::new());
    let classes = std::rc::Rc::clone(&walk.classes);
    // `isinstance` would run the Python code of a metaclass such as `ABCMeta`.
    let mut is_wanted = |object: &Object<'py>| {
        *verdicts.entry(object.get_type_ptr()).or_insert_with(|| {
            classes
                .bases(object.get_type().as_any())
                .is_ok_and(|bases| bases.iter().any(|base| base.is(class)))
        })
    };
    walk.deadline.share(0.7);
    let is_whole =
        each_object(py, &mut walk, most, |_, object| found.extend(is_wanted(&object).then_some(object)))?;
    found.reverse();
    if let Some((_, code)) = limit.filter(|_| !is_whole) {
        for each in &found {
            walk.mark_seen(each);
        }
        let variables = Scopes::new(py, &code, &mut walk)?.own.concat();
        let near = collect(&mut walk, variables, |_, to, _| !to.is_tensor(), |node| is_wanted(&node.object))?;
        found.extend(near.into_iter().map(|(_, node)| node.object));
    }
    Ok((found, is_whole))
}

/// The total length of the containers that are now at a path of a census. Its first step names the `root`, or
/// else a variable.
pub fn length_at<'py>(
    py: Python<'py>,
    root: Option<Object<'py>>,
    steps: &[String],
    code: &OwnCode,
) -> PyResult<usize> {
    let Some((name, steps)) = steps.split_first() else { return Ok(0) };
    let running = || Some(code.running_variables(py).ok()?.0.into_iter().find(|(each, _)| each == name)?.1);
    let root = root.or_else(running).or_else(|| roots::global(py, name).ok()?);
    let mut walk = Walk::new(py, f64::INFINITY)?;
    let mut waiting: Vec<_> = root.into_iter().map(|root| (root, steps)).collect();
    let (mut length, mut links, mut text) = (0, Links::new(), String::new());
    for _ in 0..MAX_TENSORS {
        let Some((object, steps)) = waiting.pop() else { break };
        let node = walk.classes.node(object)?;
        let contents = Contents::of(&node)?;
        if let (Some(contents), []) = (&contents, steps) {
            length += contents.length;
            continue;
        }
        links::of_object(&node, contents.as_ref(), &walk.classes, 4 * MAX_TENSORS, &mut links)?;
        for (link, child) in links.drain(..) {
            text.clear();
            link.spell(&mut text, false);
            let rest = if text.is_empty() {
                Some(steps)
            } else {
                steps.split_first().filter(|(step, _)| **step == text).map(|(_, rest)| rest)
            };
            waiting.extend(rest.filter(|_| walk.mark_seen(&child)).map(|rest| (child, rest)));
        }
    }
    Ok(length)
}
