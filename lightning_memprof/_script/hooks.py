"""Hears every `backward`, every new optimizer and every optimizer's step in the process."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_memprof import _private
from lightning_memprof._manual import StepHooks


class GlobalHooks(StepHooks):
    def __init__(self, tell: Callable[..., None]) -> None:
        super().__init__(tell)
        self._handles[0] = [
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        ]
        self._in_backward = False
        self._hear = self._tell
        self._tell = self._tell_outside_backward
        # torch has no hook for this. `Tensor.backward` looks the function up at each call.
        self._original = torch.autograd.backward
        self._wrapper = functools.wraps(self._original)(functools.partial(self._backward))
        torch.autograd.backward = self._wrapper
        self._stop_hearing = _private.hear_of_new_optimizers(lambda: self._tell("optimizer_made"))

    def remove(self) -> None:
        super().remove()
        self._stop_hearing()
        self._hear = lambda *_: None
        if torch.autograd.backward is self._wrapper:
            torch.autograd.backward = self._original

    def _tell_outside_backward(self, event: str, *args: Any) -> None:
        """An optimizer that steps from a gradient's hook is part of backward."""
        if not self._in_backward:
            self._hear(event, *args)
        elif event == "optimizer_used":
            self._hear("optimizer_in_backward", *args)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tell("optimizer_used", optimizer)
        # A step that raised has had no second hook, so the steps that are running are counted afresh.
        caller = sys._getframe(1)
        self._depth = sum(frame.f_code is caller.f_code for frame, _ in traceback.walk_stack(caller)) - 1
        return super()._before(optimizer, args, kwargs)

    def _stepped(self, optimizer: Any) -> None:
        self._tell("optimizer_stepped", optimizer)

    def _backward(self, *args: Any, **kwargs: Any) -> None:
        # Activation checkpointing calls it again from inside.
        if self._in_backward:
            return self._original(*args, **kwargs)
        self._tell("backward_start")
        self._in_backward = True
        try:
            self._original(*args, **kwargs)
        finally:
            self._in_backward = False
        return self._tell("backward_end")
