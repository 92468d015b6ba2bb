"""Finds the tensors that Python can reach, and their storages.

No user code runs: objects are told apart by `type`, which a dead weak proxy survives and a lazy
module does not notice, and a tensor's attributes are read through torch's own class. Call these
under `torch_internals.without_torch_function`, and let go of what they return.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lightning_memprof import _faults, _native
from lightning_memprof._tensors import storages

_SPARSE_PARTS = {
    torch.sparse_coo: (".indices", ".values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), (".crow_indices", ".col_indices", ".values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), (".ccol_indices", ".row_indices", ".values")),
}


class Part(NamedTuple):
    """A dense tensor that holds some or all of another's data, and the storage under it."""

    tensor: torch.Tensor
    suffix: str
    device: torch.device
    address: int
    size: int


def attribute(tensor: torch.Tensor, name: str) -> Any:
    """An attribute or a method, whatever a subclass has made of it."""
    return getattr(torch.Tensor, name).__get__(tensor)


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    """Asking any other tensor for its gradient gives a warning."""
    try:
        keeps_one = attribute(tensor, "is_leaf") or attribute(tensor, "retains_grad")
    except RuntimeError:
        # A view whose base was changed in place, as FSDP leaves them, cannot say.
        return None
    found: torch.Tensor | None = attribute(tensor, "grad") if keeps_one else None
    return found


def live_tensors(known: Iterable[torch.Tensor] = ()) -> list[torch.Tensor]:
    """Each tensor once, the `known` first. A gradient has no Python object until it is asked for."""
    found = {id(tensor): tensor for tensor in (*known, *_native.instances_of(torch.Tensor)[0])}
    gradients = (gradient(tensor) for tensor in list(found.values()))
    found.update((id(each), each) for each in gradients if each is not None)
    return list(found.values())


def parts(tensor: torch.Tensor) -> list[Part]:
    """Empty for a tensor with no memory of its own: a meta or fake one, or one inside `vmap`."""
    try:
        dense = _dense(tensor)
        suffixes = _SPARSE_PARTS.get(attribute(tensor, "layout"), ())
        if len(suffixes) != len(dense):
            suffixes = ("",) if len(dense) == 1 else tuple(f".part{index}" for index in range(len(dense)))
        found = []
        for each, suffix in zip(dense, suffixes, strict=True):
            storage = attribute(each, "untyped_storage")()
            if (
                storage.device.type != "meta"
                and (size := storage.nbytes())
                and (address := storage.data_ptr())
            ):
                found.append(Part(each, suffix, storage.device, address, size))
    except (RuntimeError, TypeError) as error:
        _faults.raise_if_the_jobs_own(error)
        return []
    return found


def _dense(tensor: torch.Tensor) -> list[torch.Tensor]:
    if attribute(tensor, "layout") is torch.strided and not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    return storages.dense_parts(tensor)
