"""Tells whether a tensor is what it was, without a copy of it."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import torch

_ELEMENTS = 1024
# Multiples of a large prime spread evenly over a tensor of any shape.
_STRIDE = 2_147_483_647
# Atomic additions round differently in each run, and TF32 products on a GPU magnify that.
_NOISE = {"cpu": 1e-5}
_GPU_NOISE = 1e-3
_ROUNDINGS = 4
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense array of numbers, which can be copied and read as any other."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    is_dense = is_dense and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    # FSDP takes a weight's memory away between its uses, and reading it then would crash.
    is_dense = is_dense and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())
    return is_dense and (tensor.element_size() > 1 or not tensor.is_floating_point())


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its bits as integers, which needs no scratch."""
    bits = _INTEGERS[min(tensor.element_size(), 8)]
    values = (
        torch.view_as_real(tensor.detach().resolve_conj()) if tensor.element_size() > 8 else tensor.detach()
    )
    return torch.sum(
        values.view(bits), tuple(range(values.dim())), dtype=bits, out=_zeros((), bits, tensor.device)
    )


def differ(firsts: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Whether each tensor has another checksum now. It waits for a GPU."""
    pairs = zip(firsts, tensors, strict=True)
    seconds = [checksum(tensor) if is_plain(tensor) else first for first, tensor in pairs]
    return [first.item() != second.item() for first, second in zip(firsts, seconds, strict=True)]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """They are copied from the host, so a result is also defined on a simulated GPU that runs no kernel."""
    return torch.zeros(shape, dtype=dtype, device="cpu").to(device)


class Sample:
    """A few elements, to compare a recomputed tensor with up to rounding. Taking them waits for a GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        count, kind = min(tensor.numel(), _ELEMENTS), tensor.device.type
        places = torch.arange(count, device="cpu") * _STRIDE % max(tensor.numel(), 1)
        taken = _zeros((count,), tensor.dtype, tensor.device)
        taken = torch.take(tensor.detach(), places.to(tensor.device), out=taken).cpu()
        values = (taken.abs() if taken.is_complex() else taken).double().nan_to_num(0, 0, 0)
        # Thousands of them wait for the first backward, and would count as tensors of a job on the CPU.
        self._values = array("d", values.tolist())
        dtypes = [tensor.dtype] if tensor.is_floating_point() else []
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            dtypes.append(torch.get_autocast_dtype(kind))
        roundings = (_ROUNDINGS * torch.finfo(dtype).eps for dtype in dtypes)
        self._tolerance = max([_NOISE.get(kind, _GPU_NOISE), *roundings])

    def matches(self, tensor: torch.Tensor) -> bool:
        first, second = self._values, Sample(tensor)._values
        if first == second or len(first) != len(second):
            return first == second
        return math.dist(first, second) <= self._tolerance * math.hypot(*first)
