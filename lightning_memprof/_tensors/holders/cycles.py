"""Names the reference cycle that holds a tensor which no variable leads to, without collecting it.

Garbage that piles up was made lately. So only the newest objects of each generation are looked at.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import CellType, FrameType, TracebackType
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._internals import containers
from lightning_memprof._tensors.holders.deadline import Deadline
from lightning_memprof._tensors.holders.trail import Trail

# Several times what the collector lets pass between two collections of the middle generation.
_OBJECTS_A_GENERATION = 30_000
# The references of a longer container are not read, so no cycle through it is found.
_MAX_LENGTH = 10_000
_OBJECTS_BETWEEN_CLOCKS = 64
_MAX_CYCLE_OBJECTS = 500
_MAX_NAMES = 3
_PLUMBING = (dict, list, tuple, set, CellType, TracebackType, torch.Tensor)


class NewObjects:
    """It refers to each of its objects exactly once, and so can account for their reference counts.

    It must be closed. Some of the objects lead back to it, so it would itself be a cycle that keeps them.
    """

    def __init__(self, generations: Sequence[int], classes: tuple[type, ...]) -> None:
        """The same listing also finds the objects of `classes`, however old."""
        self._objects: dict[int, Any] = {}
        self._instances: list[Any] = []
        for generation in generations:
            newest, instances = _native.newest_objects(classes, generation, _OBJECTS_A_GENERATION)
            self._objects.update((id(found), found) for found in newest)
            self._instances += instances
            # A later generation's listing may have these lists in it.
            newest.clear()
            instances.clear()
        self._objects.pop(id(self._objects), None)
        # For each object, those that refer to it, once for each reference. All are given by their ids.
        self._referrers: dict[int, list[int]] = defaultdict(list)

    def close(self) -> None:
        self._objects.clear()
        self._instances.clear()

    def take_instances(self) -> list[Any]:
        """They must be dropped before references are read."""
        taken = self._instances.copy()
        self._instances.clear()
        return taken

    def tensors(self) -> list[int]:
        """The ids of the dense ones, newest first."""
        found = self._objects.items()
        return [key for key, each in found if type(each) is torch.Tensor and each.layout is torch.strided]

    def tensor(self, key: int) -> torch.Tensor:
        found: torch.Tensor = self._objects[key]
        return found

    def read_references(self, deadline: Deadline) -> bool:
        """Returns whether there was time for all."""
        # A tuple joins when an object turns out to hold it, which shows that it is complete.
        waiting = list(self._objects)[::-1]
        read = 0
        while waiting:
            read += 1
            if read % _OBJECTS_BETWEEN_CLOCKS == 0 and deadline.has_passed():
                return False
            key = waiting.pop()
            value = self._objects[key]
            if issubclass(type(value), containers.KINDS) and containers.length(value) > _MAX_LENGTH:
                continue
            for referent in gc.get_referents(value):
                if type(referent) is tuple and id(referent) not in self._objects and gc.is_tracked(referent):
                    self._objects[id(referent)] = referent
                    waiting.append(id(referent))
                if id(referent) in self._objects:
                    self._referrers[id(referent)].append(key)
        return True

    def cycle_behind(self, tensor: int) -> Trail | None:
        """Follows references backwards. If they account for every reference to all that was met, then
        nothing outside can reach the tensor."""
        # An object that only a dictionary refers to shows how many references the counting itself takes.
        ours = _references({0: []}, 0)
        known = [tensor]
        for key in known:
            referrers = self._referrers[key]
            if _references(self._objects, key) - ours != len(referrers) or len(known) > _MAX_CYCLE_OBJECTS:
                return None
            known += [each for each in dict.fromkeys(referrers) if each not in known]
        return _describe([self._objects[key] for key in known]) if len(known) > 1 else None


def _references(objects: dict[int, Any], key: int) -> int:
    return sys.getrefcount(objects[key])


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
