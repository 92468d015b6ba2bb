"""Stands in front of the Trainer's profiler during a stage, to hear Lightning's profiler actions.

They mark what no callback hook does: a fetch, a transfer, the end of a checkpoint, an exception in
a spawned worker. The user's profiler gets every call as before, and `isinstance` still holds.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from types import TracebackType
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling

from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals.lightning import Action

_MAX_REMEMBERED = 4096


class ActionEvents(Protocol):
    # Whether `action_failed` is wanted for the actions that are no boundary too.
    watches_every_action: bool

    def action_start(self, action: Action, /) -> None: ...
    def action_stop(self, action: Action, /) -> None: ...
    def action_failed(self, action: Action | None, exception: BaseException, /) -> None: ...


class Relay:
    _memprof_profiler: Any
    _memprof_events: ActionEvents
    # With no profiler, an action has no state. Reusing it is cheaper than what Lightning does for none.
    _memprof_actions: dict[str, AbstractContextManager[Any]]

    def __init__(self, profiler: Any, events: ActionEvents) -> None:
        object.__setattr__(self, "_memprof_profiler", profiler)
        object.__setattr__(self, "_memprof_events", events)
        object.__setattr__(self, "_memprof_actions", {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._memprof_profiler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memprof_profiler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._memprof_actions.clear()
        setattr(self._memprof_profiler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._memprof_profiler.__reduce_ex__(protocol)

    def start(self, action_name: str) -> None:
        if kind := lightning_internals.action_kind(action_name):
            self._memprof_events.action_start(kind)
        self._memprof_profiler.start(action_name)

    def stop(self, action_name: str) -> None:
        self._memprof_profiler.stop(action_name)
        if kind := lightning_internals.action_kind(action_name):
            self._memprof_events.action_stop(kind)

    def profile(self, action_name: str) -> Any:
        profiler = self._memprof_profiler
        # Inside a compiled step, hearing an action would break the graph. None there is a boundary.
        if is_dynamo_compiling():
            return profiler.profile(action_name)
        if (known := self._memprof_actions.get(action_name)) is not None:
            return known
        events, kind = self._memprof_events, lightning_internals.action_kind(action_name)
        reusable = (
            lightning_internals.is_idle_action(profiler, action_name)
            and len(self._memprof_actions) < _MAX_REMEMBERED
        )
        theirs = nullcontext(action_name) if reusable else profiler.profile(action_name)
        action = _Watched(events, kind, theirs) if kind or events.watches_every_action else theirs
        if reusable:
            self._memprof_actions[action_name] = action
        return action


class _Watched(ContextDecorator):
    """An action of no kind is no boundary, and only matters if an exception leaves it."""

    def __init__(
        self, events: ActionEvents, kind: Action | None, theirs: AbstractContextManager[Any]
    ) -> None:
        self._events, self._kind, self._theirs = events, kind, theirs

    def __enter__(self) -> Any:
        if self._kind:
            self._events.action_start(self._kind)
        try:
            return self._theirs.__enter__()
        except BaseException as their_error:
            self._events.action_failed(self._kind, their_error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        try:
            swallowed = self._theirs.__exit__(kind, error, trace)
        except BaseException as their_error:
            self._events.action_failed(self._kind, their_error)
            raise
        if error is not None and not swallowed:
            self._events.action_failed(self._kind, error)
        elif self._kind:
            self._events.action_stop(self._kind)
        return swallowed
