"""Finds the optimizer phase under manual optimization.

There the user's code goes on after an optimizer's step, may step an optimizer that Lightning does
not wrap, and may run inside a closure. Only torch's own step hooks see all three.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from lightning_memprof import _private


class StepHooks:
    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        self._handles: dict[int, list[Any]] = {}
        # A subclass that calls `super().step()` fires the hooks twice.
        self._depth = 0

    def watch(self, optimizers: Iterable[Any]) -> None:
        """Called at each batch's start, since optimizers can be replaced."""
        self._depth = 0
        for optimizer in optimizers:
            if id(optimizer) not in self._handles and _private.takes_step_hooks(optimizer):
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
        self._tell("optimizer_start")
        return None

    def _after(self, optimizer: Any, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            self._stepped(optimizer)

    def _stepped(self, optimizer: Any) -> None:
        self._tell("optimizer_end")

    def _as_forward(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._tell("optimizer_end")
            result = closure(*args, **kwargs)
            self._tell("optimizer_start")
            return result

        return run
