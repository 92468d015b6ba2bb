"""`apply`, and the reading of changes that the callbacks share. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from lightning_memprof import _native
from lightning_memprof._vocabulary import Framework

if TYPE_CHECKING:
    import torch


def parse(given: Iterable[str | Sequence[str]], framework: Framework) -> tuple[str, ...]:
    """One string for each change. One that only the user can make is refused, with what to type."""
    texts: list[Any] = [
        text for each in given for text in (each if isinstance(each, list | tuple) else [each])
    ]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(
                f'A change is a string, such as "checkpoint=net.layers.*", and not {type(text).__name__}.'
            )
    return tuple(_native.changes_to_make(texts, framework))


class Applied:
    """The changes that `apply` has made. `remove()`, or the end of a `with` block, takes them back."""

    __module__ = "lightning_memprof"

    def __init__(self, model: torch.nn.Module, changes: tuple[str, ...]) -> None:
        from lightning_memprof._changes import replacements

        self.changes = changes
        self._undo = replacements.make(model, changes)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Applied:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.remove()


def apply(model: torch.nn.Module, *changes: str | Sequence[str]) -> Applied:
    """Makes changes that `plan` names, such as "checkpoint=layers.*", for Fabric or a plain loop.

    What the model learns stays the same. Its `state_dict`, its pickles and its copies are a plain model's.

    Raises:
        ValueError: A change is malformed, matches nothing, cannot be made on this model, or is a setting
            that you must make yourself. The model is then as it was.
    """
    return Applied(model, parse(changes, "script"))
