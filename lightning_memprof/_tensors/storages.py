"""Finds the storages behind tensors, keeping nothing alive and running no user code."""

from __future__ import annotations

from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch

from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals

_MAX_DEPTH = 4
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def subscript(key: Any) -> str:
    if type(key) is str:
        return f'["{key}"]'
    return f"[{key}]" if type(key) is int else "[...]"


def attributes(value: Any) -> dict[str, Any]:
    """Its `__dict__` and its slots, read without `__getattr__` or any property."""
    found: dict[str, Any] = {}
    for base in reversed(type.__getattribute__(type(value), "__mro__")):
        members = type.__getattribute__(base, "__dict__")
        if type(own := members.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            # A proxy that is written in C may forward even this, and give anything.
            with suppress(Exception):
                if issubclass(type(table := own.__get__(value)), dict):
                    found.update(containers.items(table))
        for name, member in members.copy().items() if "__slots__" in members else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def dense_parts(tensor: torch.Tensor, depth: int = 0) -> list[torch.Tensor]:
    """The ordinary tensors that hold this one's data: a DTensor's local shard, a sparse one's parts."""
    if type(tensor) not in _PLAIN and hasattr(type(tensor), "__tensor_flatten__"):
        inner = [value for value in attributes(tensor).values() if issubclass(type(value), torch.Tensor)]
        return [part for value in inner if depth < _MAX_DEPTH for part in dense_parts(value, depth + 1)]
    layout = tensor.layout
    if layout is torch.strided:
        return [tensor]
    if layout is torch.sparse_coo:
        return torch_internals.coo_parts(tensor)
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return []


def address(tensor: torch.Tensor) -> int:
    """Where a dense tensor's storage starts, or 0 if it has no memory."""
    try:
        # `untyped_storage()` would attach a Python object to the storage for the rest of its life.
        first = tensor.data_ptr()
        return max(first - int(tensor.storage_offset()) * tensor.element_size(), 0) if first else 0
    except RuntimeError:
        return 0


def reports_its_free(tensor: torch.Tensor) -> bool:
    """Whether torch's default CPU allocator made this storage.

    A worker's batch, a NumPy array, a mapped file and pinned memory never tell the tap that they
    are gone. Counting one as live would be a leak that does not exist.
    """
    storage = tensor.untyped_storage()
    pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return storage.resizable() and not storage.is_shared() and not pinned
