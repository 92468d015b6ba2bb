"""Replaces a method of one object, without changing its class, its lifetime or its copies."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]


class Override:
    """Stands in the owner's `__dict__`, and calls `replacement(original, *args, **kwargs)`."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        # A strong reference would be a cycle, which keeps a deleted model's weights until a collection.
        self._owner = weakref.ref(owner)
        self._name = name
        self._replacement: Callable[..., Any] | None = replacement
        self.previous = vars(owner).get(name)
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Any:
        """What the call would have been. `inspect.signature` follows this name."""
        owner = self._owner()
        return self.previous or getattr(type(owner), self._name).__get__(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._replacement is None:
            return self.__wrapped__(*args, **kwargs)
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that bypasses `__getstate__` must get its own method, and not call the original's."""
        if self.previous is None:
            return getattr, (self._owner(), self._name)
        return operator.getitem, ([self.previous], 0)

    def remove(self) -> None:
        """If something has wrapped this since, it stays there and only passes calls on."""
        self._replacement = None
        attributes = getattr(self._owner(), "__dict__", {})
        while isinstance(top := attributes.get(self._name), Override) and top._replacement is None:
            del attributes[self._name]
            if top.previous is not None:
                attributes[self._name] = top.previous


def override(owner: Any, **replacements: Callable[..., Any]) -> Undo:
    """A pickle or a copy of `owner` is as it would have been, so it loads without this package."""
    if hasattr(type(owner), "__getstate__"):
        replacements["__getstate__"] = _state_without_overrides
    made = [Override(owner, name, replacement) for name, replacement in replacements.items()]

    def undo() -> None:
        for each in made:
            each.remove()

    return undo


def _state_without_overrides(original: Callable[[], Any]) -> Any:
    if not isinstance(state := original(), dict):
        return state
    plain = {name: beneath(value) for name, value in state.items()}
    return {name: value for name, value in plain.items() if value is not None or state[name] is None}


def beneath(attribute: Any) -> Any:
    """What an object's attribute would be without our overrides. None if it would have none."""
    while isinstance(attribute, Override):
        attribute = attribute.previous
    return attribute
