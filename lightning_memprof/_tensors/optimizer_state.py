"""Finds the tensors in optimizers' state, and names them after their parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._internals import containers
from lightning_memprof._tensors.tags import Named


class OptimizerState:
    def __init__(self, optimizers: Callable[[], Sequence[Any]]) -> None:
        self._optimizers = optimizers
        # Each parameter's name and its module's path, by its identity.
        self.parameters: dict[int, tuple[str, str]] = {}
        # How many parameters each table of state had when it was last read, by the table's identity.
        self._lengths: dict[int, int] = {}

    def every(self) -> Iterator[Named]:
        self._lengths.clear()
        return self.new()

    def new(self) -> Iterator[Named]:
        """The state of the parameters that have got theirs since the last call, as a table's last entries."""
        for optimizer, table in self._tables():
            added = len(table) - self._lengths.get(id(table), 0)
            self._lengths[id(table)] = len(table)
            if added > 0:
                yield from self._named(optimizer, containers.last_items(table, added)[::-1])

    def of(self, parameters: Sequence[torch.Tensor]) -> Iterator[Named]:
        for optimizer, table in self._tables():
            yield from self._named(optimizer, ((each, dict.get(table, each)) for each in parameters))

    def _tables(self) -> Iterator[tuple[str, dict[Any, Any]]]:
        for optimizer in self._optimizers():
            # Wrappers such as ZeroRedundancyOptimizer keep the state in an optimizer inside them.
            kinds = containers.classes(vars(optimizer), list(vars(optimizer))).items()
            inner = (
                vars(optimizer).get(name) for name, kind in kinds if issubclass(kind, torch.optim.Optimizer)
            )
            for candidate in (optimizer, *inner):
                if isinstance(candidate, torch.optim.Optimizer) and isinstance(
                    table := vars(candidate).get("state"), dict
                ):
                    yield type(candidate).__name__, table

    def _named(self, optimizer: str, entries: Iterable[tuple[Any, Any]]) -> Iterator[Named]:
        for parameter, state in entries:
            name, path = self.parameters.get(id(parameter), ("<parameter>", None))
            for key, value in containers.items(state) if isinstance(state, dict) else [("state", state)]:
                prefix = f"{optimizer}.{name}.{key}"
                # Nearly all state is a bare tensor, which is not worth the set-up of a walk.
                is_bare = type(value) is torch.Tensor
                found = [(prefix, value)] if is_bare else _native.tensors_in(value, prefix, objects=False)
                yield from ((tensor, whole_name, path) for whole_name, tensor in found)
