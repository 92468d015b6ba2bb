"""Copies from the job's built-in containers, which its other threads may be changing. No user code runs.

A loop in Python can lose the GIL between two items, and then fails if the container has changed. Here
the iterator is made and used up within one call of C code, which keeps the GIL.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any

KINDS = (dict, list, tuple, deque, set, frozenset)
# Before Python 3.12 the collector can run even inside C code, and a finalizer can give the GIL away.
# That hardly happens twice in a row.
_ATTEMPTS = 3
# Passing over an item takes 20 ns, and in a forked worker copies the page that it is on.
_MAX_SKIPPED = 20_000
# Its multiples fill the gaps between the earlier ones evenly.
_GOLDEN = 0.6180339887


def length(value: Any) -> int:
    """The number of items of a built-in container, and otherwise 0."""
    return next((base.__len__(value) for base in KINDS if issubclass(type(value), base)), 0)


def items(mapping: Any, most: int | None = None) -> list[tuple[Any, Any]]:
    """A dictionary's first items. TorchScript's tables are no dictionaries, and make the copy themselves."""
    if not issubclass(type(mapping), dict):
        return list(islice(mapping.items(), most))
    return _copy(iter, dict.items(mapping), most)


def last_items(mapping: dict[Any, Any], most: int) -> list[tuple[Any, Any]]:
    return _copy(reversed, dict.items(mapping), most)


def elements(collection: Any, most: int) -> list[Any]:
    return _copy(_base(collection).__iter__, collection, most)


def last_elements(collection: Any, most: int) -> list[Any]:
    """The last first. Only lists and deques have any."""
    base = _base(collection)
    return _copy(base.__reversed__, collection, most) if base in (list, deque) else []


def sample(container: Any, count: int) -> list[tuple[Any, ...]]:
    """About `count` evenly spaced items, in an order of which any start is spread out too. A dictionary's
    are pairs. Only lists and tuples can be skipped through, so of the others only the start is sampled."""
    base, size = _base(container), length(container)
    if base in (list, tuple):
        found = [(item,) for item in base.__getitem__(container, slice(0, None, _stride(size, count)))]
    else:
        stride = _stride(min(size, _MAX_SKIPPED), count)
        if base is dict:
            found = _copy(iter, dict.items(container), _MAX_SKIPPED, stride)
        else:
            found = [(item,) for item in _copy(base.__iter__, container, _MAX_SKIPPED, stride)]
    return [found[index] for index in sorted(range(len(found)), key=lambda index: index * _GOLDEN % 1)]


def _stride(size: int, count: int) -> int:
    """It is odd, so that items which take turns are both seen."""
    return size // count | 1


def _base(collection: Any) -> Any:
    return next(base for base in KINDS if issubclass(type(collection), base))


def _copy(
    iterate: Callable[[Any], Iterable[Any]], container: Any, most: int | None, stride: int = 1
) -> list[Any]:
    for _ in range(_ATTEMPTS):
        with suppress(RuntimeError):
            return list(islice(chain.from_iterable(map(iterate, (container,))), 0, most, stride))
    return []
