"""Finds the optimizer phase where the user's own code steps the optimizers.

That code goes on after an optimizer's step, may step an optimizer that no framework wraps, and may run
inside a closure. Only torch's own step hooks see all three.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from lightning_memprof._internals import torch as torch_internals


class OptimizerEvents(Protocol):
    def optimizer_start(self) -> None:
        """An optimizer's own work begins, or goes on after its closure."""

    def optimizer_end(self) -> None:
        """Its step has ended, or it calls its closure."""


class StepHooks:
    def __init__(self, events: OptimizerEvents) -> None:
        self._events = events
        self._handles: dict[int, list[Any]] = {}
        # A subclass that calls `super().step()` fires the hooks twice.
        self._depth = 0

    def watch(self, optimizers: Iterable[Any]) -> None:
        """Called at each batch's start, since optimizers can be replaced."""
        self._depth = 0
        for optimizer in optimizers:
            if id(optimizer) not in self._handles and torch_internals.takes_step_hooks(optimizer):
                self._handles[id(optimizer)] = [
                    optimizer.register_step_pre_hook(self._before),
                    optimizer.register_step_post_hook(self._after),
                ]

    def remove(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()

    def _before(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._as_forward(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._as_forward(args[1])), kwargs
        self._events.optimizer_start()
        return None

    def _after(self, optimizer: Any, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            self._stepped(optimizer)

    def _stepped(self, optimizer: Any) -> None:
        self._events.optimizer_end()

    def _as_forward(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._events.optimizer_end()
            result = closure(*args, **kwargs)
            self._events.optimizer_start()
            return result

        return run
