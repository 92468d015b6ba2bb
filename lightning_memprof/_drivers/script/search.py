"""Looks for a script's models and optimizers among Python's objects, within a budget of time."""

from __future__ import annotations

import functools
from typing import TypeVar

from lightning_memprof import _native
from lightning_memprof._internals.lightning import LIBRARY
from lightning_memprof._probes import frame_rules
from lightning_memprof._tensors.holders import WALK_S, OwnCode
from lightning_memprof._time_budget import TimeBudget

# Searches get this share of the time, and at once enough for a script's set-up.
_BUDGET = (0.0025, 1.0)
# Once that is used up, a search only has time for the newest objects and the script's variables.
_BRIEF_S = 0.02

_T = TypeVar("_T")


class InstanceSearch:
    def __init__(self) -> None:
        self.heap_was_too_large = False
        self._budget = TimeBudget(*_BUDGET)

    def instances_of(self, kind: type[_T]) -> list[_T]:
        """All of them, or in a large heap those that are new or that the job's variables lead to."""
        has_time = self._budget.is_left()
        with self._budget.spending():
            found, is_whole = _native.instances_of(kind, (WALK_S if has_time else _BRIEF_S, self._code))
        self.heap_was_too_large |= has_time and not is_whole
        return found

    @functools.cached_property
    def _code(self) -> OwnCode:
        return OwnCode("__main__", tuple(prefix for prefix, _ in frame_rules.paths([LIBRARY])))
