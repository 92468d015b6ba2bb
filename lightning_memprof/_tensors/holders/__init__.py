"""Finds which of the job's variables hold its tensors.

All of it runs on the training thread, is bounded, keeps no reference, and runs none of the job's code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals
from lightning_memprof._tensors import heap, storages
from lightning_memprof._tensors.holders import census, cycles, earlier_models, registries, scopes, unnamed
from lightning_memprof._tensors.holders.deadline import Deadline
from lightning_memprof._tensors.holders.trail import Root, Trail
from lightning_memprof._tensors.holders.walk import Walk
from lightning_memprof._tensors.module_tree import ModuleTree
from lightning_memprof._tensors.owners import Model

__all__ = ["Root", "Search", "package_of"]

# With what follows it, the job then pauses for under half a second.
_SEARCH_S = 0.35
# Each stage may take this part of the time that is left, so that one large object cannot take it all.
_SHARE = 0.5
# The variables of the running code are likelier holders than those of the other modules.
_RUNNING_SHARE = 0.8
# The walks from all roots together leave this much of the time to autograd's graphs and to garbage.
_AFTER_THE_ROOTS_S = 0.12
# Garbage is only searched for once this much growth has no holder.
_WORTH_A_SEARCH = 1 << 20
# The largest tensors are traced back until one is in a cycle, which is taken to hold the rest.
_MAX_TRACED = 64

_NO_TIME = f"the search was stopped after {_SEARCH_S} s, so as not to hold up the job"
_TOO_MANY = "the process has too many Python objects to search them all for a reference cycle"


class Search:
    """The walks of one segment."""

    def __init__(
        self,
        growth: _native.Growth,
        model: Model,
        roots: Callable[[], Sequence[Root]],
        foreign: tuple[str, ...],
    ) -> None:
        """The variables of code in the `foreign` folders are not the job's."""
        self._growth = growth
        self._model = model
        self._roots = roots
        self._foreign = foreign
        self._registries: list[census.Part] | None = None
        # The last walk left growth with no holder, and the libraries have yet to be searched.
        self.wants_registries = False
        # A walk has found tensors behind an iterator that no variable has, so later ones look there too.
        self._lists_iterators = False
        self._awaits_earlier_models = isinstance(model, ModuleTree)
        self.remember_model(())

    def remember_model(self, optimizers: Sequence[Any]) -> None:
        """For later stages, which weigh it if it is still alive."""
        if isinstance(self._model, ModuleTree):
            earlier_models.history.remember(self._model.root, optimizers, self)

    def find_registries(self, block_bytes: Callable[[int], int | None]) -> bool:
        """Returns whether a library has any that another walk should look into."""
        self.wants_registries, self._registries = False, []
        variables = scopes.variables(package_of(self._model), self._foreign)
        named = (Root(name, value, "variable") for group in variables for name, value in group)
        self._registries = registries.find([*self._roots(), *named], block_bytes)
        return bool(self._registries)

    def record(self, batch: object) -> str | None:
        """Walks from the roots in order, and then from the job's variables.

        If some growth is left with no holder, and the search was not complete, returns why not.
        """
        with census.undisturbed():
            return self._record(batch)

    def _record(self, batch: object) -> str | None:
        growth, roots = self._growth, self._roots()
        deadline, for_roots = Deadline(_SEARCH_S), Deadline(_SEARCH_S - _AFTER_THE_ROOTS_S)
        walk = Walk(roots)
        walk.visit_parameters(self._model)
        for root in roots:
            walk.visit([root], for_roots.share(_SHARE))
        scoped = scopes.variables(package_of(self._model), self._foreign)
        for variables, share in zip(scoped, (_RUNNING_SHARE, 1), strict=True):
            named = [Root(name, value, "variable") for name, value in variables]
            walk.visit(named, for_roots.share(share), variables=True)
        walk.visit(registries.as_roots(self._registries or ()), deadline.share(_SHARE), variables=True)
        walk.follow_graphs(deadline.share(_SHARE))
        obstacle = self._search_the_heap(walk, deadline) if _is_unexplained(growth, walk) else None
        if obstacle is None and walk.ran_out_of_time and _is_unexplained(growth, walk):
            obstacle = _NO_TIME
        # Only the framework's own frames hold the running batch, and it must not count as growth.
        for _, tensor in storages.tensors_in(batch, "", objects=True):
            walk.add(tensor, Trail("model", "batch", "batch", "batch"))
        graph = walk.largest_opaque_graph()
        found = [(address, size, trail) for address, (size, trail) in walk.storages.items()]
        growth.add_walk(walk.described(), found, graph, walk.objects)
        self.wants_registries = self._registries is None and graph is None and _is_unexplained(growth, walk)
        if self._awaits_earlier_models:
            self._awaits_earlier_models = False
            for pile in earlier_models.history.piles(walk, self._foreign):
                growth.add_earlier_models(pile)
        return obstacle

    def _search_the_heap(self, walk: Walk, deadline: Deadline) -> str | None:
        """Adds to the walk what an iterator with no variable holds, or a cycle. Returns what kept it from
        being sure that there is neither."""
        if deadline.has_passed():
            return _NO_TIME
        growth, is_small = self._growth, heap.is_small()
        is_thorough = is_small and growth.claim_search(list(walk.storages))
        lists_all = is_thorough or (is_small and self._lists_iterators)
        # The young generations cost little, and have a cycle unless a collection ran while it was in use.
        wanted = (heap.GENERATIONS, unnamed.CLASSES) if lists_all else (heap.young_generations(), ())
        with closing(cycles.NewObjects(*wanted)) as objects:
            if lists_all:
                self._visit_iterators(walk, objects.take_instances(), deadline)
                if not _is_unexplained(growth, walk):
                    return None
            is_found, had_time = _add_cycle(growth, walk, objects, deadline)
        if is_found:
            return None
        return _NO_TIME if not had_time else None if is_small else _TOO_MANY

    def _visit_iterators(self, walk: Walk, found: list[Any], deadline: Deadline) -> None:
        walk.visit(unnamed.iterators(found, self._foreign), deadline.share(_SHARE), variables=True)
        walk.follow_graphs(deadline.share(_SHARE))
        self._lists_iterators = any(trail.root == unnamed.NAME for trail in walk.trails)


def package_of(model: Model) -> str:
    """The package whose code is the job's own, even if it is installed."""
    return python_internals.package_of(type(model.root)) if isinstance(model, ModuleTree) else "__main__"


def _is_unexplained(growth: _native.Growth, walk: Walk) -> bool:
    return growth.unheld(list(walk.storages), [])[1] >= _WORTH_A_SEARCH


def _add_cycle(
    growth: _native.Growth, walk: Walk, objects: cycles.NewObjects, deadline: Deadline
) -> tuple[bool, bool]:
    """Returns whether it found one, and whether it had time to read all the objects."""
    tensors = objects.tensors()
    addresses = [storages.address(objects.tensor(key)) for key in tensors]
    unheld = growth.unheld(list(walk.storages), addresses)[0]
    wanted = [tensors[index] for index in unheld if addresses[index] not in walk.storages]
    wanted.sort(key=lambda key: -objects.tensor(key).numel())
    had_time = not wanted or objects.read_references(deadline.share(1))
    trail = next(filter(None, map(objects.cycle_behind, wanted[:_MAX_TRACED])), None)
    if trail is None:
        return False, had_time
    deadline = deadline.share(_SHARE)
    for key in wanted:
        walk.add_with_graph(objects.tensor(key), trail)
        if deadline.has_passed():
            break
    walk.follow_graphs(deadline.share(1))
    return True, had_time
