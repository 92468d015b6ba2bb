"""Looks for a script's models and optimizers among Python's objects, within a budget of time."""

from __future__ import annotations

import time
from typing import TypeVar

from lightning_memprof import _native
from lightning_memprof._internals.lightning import LIBRARY
from lightning_memprof._probes import frame_rules
from lightning_memprof._tensors import heap
from lightning_memprof._tensors.holders import reach

# Enough for a script's set-up. After that, listing the heap takes at most one part in `_BUDGET` of the time.
_FREE_LISTINGS = 12
_BUDGET = 400

_T = TypeVar("_T")


class Search:
    def __init__(self) -> None:
        self.heap_was_too_large = False
        self._listings = 0
        self._next_listing = 0.0
        self._foreign: tuple[str, ...] = ()

    def instances_of(self, kind: type[_T]) -> list[_T]:
        """All of them where the heap may be listed. Else those that are new, or near the job's variables."""
        started = time.monotonic()
        if not heap.is_small():
            self.heap_was_too_large = True
        elif self._listings < _FREE_LISTINGS or started >= self._next_listing:
            found = _native.instances_of(kind)
            self._listings += 1
            self._next_listing = started + (time.monotonic() - started) * _BUDGET
            return found
        self._foreign = self._foreign or tuple(prefix for prefix, _ in frame_rules.paths([LIBRARY]))
        new = [each for age in heap.young_generations() for each in _native.instances_of(kind, age)]
        return new + reach.instances_of(kind, self._foreign)
