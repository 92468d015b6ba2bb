"""`MemoryChanges` for Hugging Face's Trainer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers.trainer_callback import TrainerCallback

from lightning_memprof._changes.applied import Applied, parse


class MemoryChanges(TrainerCallback):
    """As `lightning_memprof.MemoryChanges`, with paths that start from the Trainer's model.

    "zero-grad-first" has nothing to do here: this Trainer releases the gradients right after each step.
    """

    __module__ = "lightning_memprof.transformers"
    _applied: Applied | None = None

    def __init__(self, changes: str | Sequence[str] = (), *more: str) -> None:
        self.changes = parse([changes, *more], "transformers")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_applied"}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A Trainer tells its callbacks of no exception, so the last training's changes may still be there.
        self.on_train_end(args, state, control)
        self._applied = Applied(kwargs["model"], self.changes)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._applied is not None:
            self._applied.remove()
