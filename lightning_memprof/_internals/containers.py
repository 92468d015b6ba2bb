"""Copies from the job's dictionaries, which its other threads may be changing. No user code runs.

A loop in Python can lose the GIL between two items, and then fails if the dictionary has changed. Here
the iterator is made and used up within one call of C code, which keeps the GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

# Before Python 3.12 the collector can run even inside C code, and a finalizer can give the GIL away.
# That hardly happens twice in a row.
_ATTEMPTS = 3


def items(mapping: Any) -> list[tuple[Any, Any]]:
    """A dictionary's items. TorchScript's tables are no dictionaries, and make the copy themselves."""
    if not issubclass(type(mapping), dict):
        return list(mapping.items())
    return _copy(iter, dict.items(mapping), None)


def last_items(mapping: dict[Any, Any], most: int) -> list[tuple[Any, Any]]:
    return _copy(reversed, dict.items(mapping), most)


def classes(table: Mapping[str, Any], names: Iterable[str]) -> dict[str, type]:
    """The class of the value under each of these names that the table has. No thread can run while this
    refers to a value, which could make `ndarray.resize` refuse."""
    present = [name for name in names if name in table]
    return dict(zip(present, map(type, map(table.get, present)), strict=True))


def _copy(iterate: Callable[[Any], Iterable[Any]], container: Any, most: int | None) -> list[Any]:
    for _ in range(_ATTEMPTS):
        with suppress(RuntimeError):
            return list(islice(chain.from_iterable(map(iterate, (container,))), most))
    return []
