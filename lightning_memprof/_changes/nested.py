"""Copies the containers in a call's arguments or results, and replaces what is in them."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lightning_memprof._internals import transformers as transformers_internals


def mapped(value: Any, replace: Callable[[Any, str], Any], name: str = "") -> Any:
    """`replace` gets each item that is no container, with the nearest key or attribute above it."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(mapped(item, replace, name) for item in value)
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(mapped(item, replace, name) for item in value)
    if kind in (dict, OrderedDict):
        return kind(
            (key, mapped(item, replace, key if type(key) is str else name)) for key, item in value.items()
        )
    if transformers_internals.is_cache(kind):
        twin = copy.copy(value)
        vars(twin).update(mapped(vars(value), replace))
        return twin
    return replace(value, name)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, lambda item, _: found.append(item))
    return found
