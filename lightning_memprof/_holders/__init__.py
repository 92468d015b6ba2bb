"""Finds which of the job's variables hold its tensors.

All of it runs on the training thread, is bounded, keeps no reference, and runs none of the job's code.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch

from lightning_memprof import _native, _private, _storages
from lightning_memprof._holders import cycles, scopes
from lightning_memprof._holders.walk import Root, Trail, Walk
from lightning_memprof._owners import Model

__all__ = ["Root", "record"]

# Searching for garbage takes tenths of a second.
_WORTH_A_SEARCH = 1 << 20


def record(evidence: _native.Evidence, model: Model, roots: Sequence[Root], batch: object) -> None:
    """Walks from `roots` in their order, and then from the job's variables."""
    # The walk's own objects would set off a collection, which hides a cycle.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with _private.without_torch_function():
            _record(evidence, model, roots, batch)
    finally:
        if collecting:
            gc.enable()


def _record(evidence: _native.Evidence, model: Model, roots: Sequence[Root], batch: object) -> None:
    walk = Walk(roots)
    walk.visit_parameters(model)
    for root in roots:
        walk.visit([root])
    package = _private.package_of(type(model)) if isinstance(model, torch.nn.Module) else "__main__"
    walk.visit((Root(*variable) for variable in scopes.variables(package)), variables=True)
    walk.follow_graphs()
    if evidence.unheld(list(walk.storages), [])[1] >= _WORTH_A_SEARCH:
        _search_garbage(evidence, walk)
    # Only Lightning's own frames hold it, and it must not count as growth.
    for _, tensor in _storages.tensors_in(batch, "", objects=True):
        walk.add(tensor, Trail("model", "batch", "batch"))
    graph = walk.largest_opaque_graph()
    found = [(address, size, trail) for address, (size, trail) in walk.storages.items()]
    evidence.add_walk(walk.described(), found, graph, walk.objects)


def _search_garbage(evidence: _native.Evidence, walk: Walk) -> None:
    tensors = [tensor for tensor in cycles.all_tensors() if tensor.layout is torch.strided]
    addresses = [_storages.address(tensor) for tensor in tensors]
    wanted = [
        index
        for index in evidence.unheld(list(walk.storages), addresses)[0]
        if addresses[index] not in walk.storages
    ]
    if not wanted:
        return
    # The largest stands for the rest. Of equals it is the oldest, which is the least likely to be in use.
    others = sorted((tensors[index] for index in wanted), key=lambda tensor: -tensor.numel())
    tensors.clear()
    sample = [others.pop(0)]
    if (name := cycles.garbage_behind(sample)) is not None:
        for tensor in (sample[0], *others):
            walk.add_with_graph(tensor, Trail("cycle", name, name))
        walk.follow_graphs()
