//! Weighs the models of the process's earlier stages that are still alive, as those of a sweep can be.
//!
//! One that a variable of the job leads to is left out, since the search reports it with that variable.

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::class::Node;
use crate::collect::collect;
use crate::garbage::Garbage;
use crate::links::Link;
use crate::walk::Walk;
use crate::{Object, address};

/// One predecessor is usual, as when the best checkpoint is loaded for a test. Two are growth.
const MIN_MODELS: usize = 2;

/// All are weak references.
#[derive(FromPyObject)]
pub struct EarlierModel<'py> {
    module: Object<'py>,
    optimizers: Vec<Object<'py>>,
    /// What recorded each of its stages. That refers to the model, and waits for the collector beside it.
    recordings: Vec<Object<'py>>,
}

/// What one earlier model has on one device: the device, whether the model is garbage, bytes, and its class.
#[derive(IntoPyObject)]
pub struct Survivor(pub String, pub bool, pub u64, pub String);

fn alive<'a, 'py: 'a>(
    references: impl IntoIterator<Item = &'a Object<'py>>,
) -> impl Iterator<Item = Object<'py>> {
    references.into_iter().filter_map(|reference| reference.call0().ok().filter(|object| !object.is_none()))
}

/// What an earlier model shares with the running one, whose storages are `counted`, is not its doing. If the
/// `walk` `was_cut_short`, it may have seen only the start of a list of them.
pub fn weigh<'py>(
    py: Python<'py>,
    mut models: Vec<EarlierModel<'py>>,
    walk: &mut Walk<'py>,
    mut counted: FxHashSet<usize>,
    was_cut_short: bool,
) -> PyResult<Vec<Survivor>> {
    let earlier = models.len().saturating_sub(1);
    models.retain(|model| alive([&model.module]).any(|module| !walk.has_seen(address(&module))));
    if models.len() < MIN_MODELS {
        return Ok(Vec::new());
    }
    let seeds = alive(models.iter().flat_map(|model| model.recordings.iter().chain([&model.module])));
    walk.deadline.share(0.7);
    let garbage = Garbage::find(py, seeds.collect(), &mut walk.deadline)?;
    let is_sure = garbage.is_whole && !(was_cut_short && models.len() < earlier);
    let mut survivors = Vec::new();
    for model in models.iter().rev() {
        let Some(module) = alive([&model.module]).next() else { continue };
        let (is_garbage, class) = (garbage.has(address(&module)), walk.classes.of(&module)?.name.clone());
        if is_garbage || is_sure {
            let sizes = sizes(alive(model.optimizers.iter()).chain([module]), walk, &mut counted)?;
            survivors.extend(
                sizes.into_iter().map(|(device, size)| Survivor(device, is_garbage, size, class.clone())),
            );
        }
    }
    Ok(survivors)
}

/// The bytes of the parameters, gradients, buffers and optimizer state, by device.
fn sizes<'py>(
    owners: impl Iterator<Item = Object<'py>>,
    walk: &mut Walk<'py>,
    counted: &mut FxHashSet<usize>,
) -> PyResult<FxHashMap<String, u64>> {
    let follows = |link: &Link<'py>, _: &Node<'py>, depth| match link {
        Link::Attribute(name) => depth == 0 && name == "state",
        _ => matches!(link, Link::Registered(_) | Link::Item { .. }),
    };
    let mut sizes = FxHashMap::default();
    for (_, tensor) in
        collect(walk, owners.map(|owner| (String::new(), owner)).collect(), follows, Node::is_tensor)?
    {
        let gradient = tensor.graph().is_none().then(|| tensor.gradient_of_leaf(&walk.classes)).flatten();
        for part in gradient.into_iter().chain([tensor]).flat_map(|each| each.plain_parts(&walk.classes)) {
            if part.storage_address().ok().flatten().is_some_and(|start| counted.insert(start)) {
                *sizes.entry(part.read("device")?.to_string()).or_default() += part.storage_size()?.0;
            }
        }
    }
    Ok(sizes)
}
