"""Counts a batch's samples."""

from __future__ import annotations

from collections import Counter
from typing import Any

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals


def batch_size(batch: Any, told: object) -> int | None:
    """`told` is what its loader was asked for, if that is a number."""
    with torch_internals.without_torch_function():
        tensors = _native.tensors_in(batch, "", objects=True)
        shapes = [tuple(tensor.shape) for _, tensor in tensors if not tensor.is_nested and tensor.dim() > 0]
    leading = Counter(int(shape[0]) for shape in shapes)
    if type(told) is not int:
        return next((size for size, _ in leading.most_common(1) if size > 0), None)
    # A dataset that is smaller than one batch.
    short = len(leading) == 1 and 0 < min(leading) < told and not any(told in shape for shape in shapes)
    return min(leading) if short else told
