"""Finds objects of a class near the job's own variables, where the heap is too large to list."""

from __future__ import annotations

from collections import deque
from typing import TypeVar

from lightning_memprof import _faults
from lightning_memprof._tensors.holders import links, scopes
from lightning_memprof._tensors.holders.deadline import Deadline

_SEARCH_S = 0.05
# Far enough for `self.parts["critic"].net`.
_MAX_DEPTH = 3

_T = TypeVar("_T")


def instances_of(kind: type[_T], foreign: tuple[str, ...]) -> list[_T]:
    """The variables of code in the `foreign` folders are not the job's."""
    deadline = Deadline(_SEARCH_S)
    queue = deque((value, 0) for variables in scopes.variables("__main__", foreign) for _, value in variables)
    seen, found = {}, []
    while queue:
        value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), kind):
            found.append(value)
        elif depth < _MAX_DEPTH and not deadline.has_passed():
            try:
                queue.extend((child, depth + 1) for _, child in links.links(value) if links.may_hold(child))
            except Exception as error:
                _faults.raise_if_the_jobs_own(error)
    return found
