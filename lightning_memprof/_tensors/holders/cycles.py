"""Names the reference cycle that holds a tensor which no variable leads to, without collecting it."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from types import CellType, FrameType, TracebackType
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._tensors.holders.trail import Trail

# Each level costs one pass over all of Python's objects.
_MAX_LEVELS = 10
_MAX_OBJECTS = 500
_MAX_NAMES = 3
_PLUMBING = (dict, list, tuple, set, CellType, TracebackType, torch.Tensor)


def all_tensors() -> list[torch.Tensor]:
    """Not by `gc.get_objects`: holding a tuple that another thread is still building makes it fail."""
    return [found for found in gc.get_referrers(torch.Tensor) if type(found) is torch.Tensor]


def garbage_behind(known: list[Any]) -> Trail | None:
    """`known` is a list of one tensor, and the caller's only reference to it.

    Follows references backwards. If they come to an end, and account for every reference to all that
    was met, then nothing outside can reach the tensor.
    """
    start = 0
    for _ in range(_MAX_LEVELS):
        level = tuple(known[start:])
        start = len(known)
        ours = {id(known), id(sys._getframe()), *map(id, known)}
        known += [found for found in _native.referrers(level) if id(found) not in ours]
        del level
        if len(known) == start:
            return _describe(known) if start > 1 and _is_closed(known) else None
        if len(known) > _MAX_OBJECTS:
            break
    return None


def _is_closed(known: list[Any]) -> bool:
    inside = Counter(map(id, gc.get_referents(*known)))
    # An object that only this list refers to shows how many references the counting itself takes.
    known.append([])
    *counts, ours = map(sys.getrefcount, known)
    known.pop()
    return all(count - ours == inside[key] for key, count in zip(map(id, known), counts, strict=True))


def _describe(known: list[Any]) -> Trail:
    """Names a cycle by the first few of its classes and functions."""
    is_frame = {
        _name(found): type(found) is FrameType
        for found in known
        if not any(type(found) is plain for plain in _PLUMBING)
    }
    shown = list(is_frame)[:_MAX_NAMES]
    name = ", ".join(shown) or type(known[-1]).__name__
    return Trail("cycle", "exception_frame" if any(map(is_frame.get, shown)) else "garbage", name, name)


def _name(found: Any) -> str:
    name: str = (
        f"{found.f_code.co_name}()"
        if type(found) is FrameType
        else type.__getattribute__(type(found), "__name__")
    )
    return name
