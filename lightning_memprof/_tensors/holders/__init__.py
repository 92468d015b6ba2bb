"""Finds which of the job's variables hold its tensors.

All of it runs on the training thread, is bounded, keeps no reference, and runs none of the job's code.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import cycles, scopes
from lightning_memprof._tensors.holders.trail import Root, Trail
from lightning_memprof._tensors.holders.walk import Walk
from lightning_memprof._tensors.owners import Model

__all__ = ["Root", "record"]

# Searching for garbage takes tenths of a second, so it waits until this much growth has no holder.
_WORTH_A_SEARCH = 1 << 20


def record(
    growth: _native.Growth, model: Model, roots: Sequence[Root], batch: object, foreign: tuple[str, ...]
) -> None:
    """Walks from `roots` in order, and then from the variables of code outside the `foreign` folders."""
    # The walk's own objects would set off a collection, which hides a cycle.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch_internals.without_torch_function():
            _record(growth, model, roots, batch, foreign)
    finally:
        if collecting:
            gc.enable()


def _record(
    growth: _native.Growth, model: Model, roots: Sequence[Root], batch: object, foreign: tuple[str, ...]
) -> None:
    walk = Walk(roots)
    walk.visit_parameters(model)
    for root in roots:
        walk.visit([root])
    package = python_internals.package_of(type(model)) if isinstance(model, torch.nn.Module) else "__main__"
    walk.visit(
        (Root(name, value, "variable") for name, value in scopes.variables(package, foreign)), variables=True
    )
    walk.follow_graphs()
    if growth.unheld(list(walk.storages), [])[1] >= _WORTH_A_SEARCH:
        _search_garbage(growth, walk)
    # Only the framework's own frames hold the running batch, and it must not count as growth.
    for _, tensor in storages.tensors_in(batch, "", objects=True):
        walk.add(tensor, Trail("model", "batch", "batch", "batch"))
    graph = walk.largest_opaque_graph()
    found = [(address, size, trail) for address, (size, trail) in walk.storages.items()]
    growth.add_walk(walk.described(), found, graph, walk.objects)


def _search_garbage(growth: _native.Growth, walk: Walk) -> None:
    tensors = [tensor for tensor in cycles.all_tensors() if tensor.layout is torch.strided]
    addresses = [storages.address(tensor) for tensor in tensors]
    wanted = [
        index
        for index in growth.unheld(list(walk.storages), addresses)[0]
        if addresses[index] not in walk.storages
    ]
    if not wanted:
        return
    # Only the largest tensor is traced back, and its cycle is taken to hold the rest. Of equal ones
    # that is the oldest, which is the least likely to be still in use.
    others = sorted((tensors[index] for index in wanted), key=lambda tensor: -tensor.numel())
    tensors.clear()
    sample = [others.pop(0)]
    if (trail := cycles.garbage_behind(sample)) is not None:
        for tensor in (sample[0], *others):
            walk.add_with_graph(tensor, trail)
        walk.follow_graphs()
