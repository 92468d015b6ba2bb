"""Stands in front of the Trainer's profiler during a stage, to hear Lightning's profiler actions.

They mark what no callback hook does: a fetch, a transfer, the end of a checkpoint, an exception in
a spawned worker. The user's profiler gets every call as before, and `isinstance` still holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from lightning_memprof import _private

if TYPE_CHECKING:
    from lightning_memprof._stage import Stage


class Relay:
    _memprof_profiler: Any
    _memprof_stage: Stage

    def __init__(self, profiler: Any, stage: Stage) -> None:
        object.__setattr__(self, "_memprof_profiler", profiler)
        object.__setattr__(self, "_memprof_stage", stage)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._memprof_profiler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memprof_profiler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._memprof_profiler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._memprof_profiler.__reduce_ex__(protocol)

    def start(self, action_name: str) -> None:
        if kind := _private.action_kind(action_name):
            self._memprof_stage.tell("action_start", kind)
        self._memprof_profiler.start(action_name)

    def stop(self, action_name: str) -> None:
        self._memprof_profiler.stop(action_name)
        if kind := _private.action_kind(action_name):
            self._memprof_stage.tell("action_stop", kind)

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        theirs: AbstractContextManager[Any] = self._memprof_profiler.profile(action_name)
        # Inside a compiled step, hearing an action would break the graph. None there is a boundary.
        if torch.compiler.is_compiling():
            return theirs
        stage, kind = self._memprof_stage, _private.action_kind(action_name)
        return _watch(stage, kind, theirs) if kind or stage.watches_every_action else theirs


@contextmanager
def _watch(stage: Stage, kind: str | None, theirs: AbstractContextManager[Any]) -> Iterator[Any]:
    """An action of no kind is no boundary, and only matters if an exception leaves it."""
    if kind:
        stage.tell("action_start", kind)
    try:
        with theirs as value:
            yield value
    except BaseException as exception:
        stage.saw(exception, kind)
        raise
    if kind:
        stage.tell("action_stop", kind)
