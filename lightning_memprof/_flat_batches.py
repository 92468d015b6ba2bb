"""The quick way to tag the usual batch: a tensor, or a plain tuple, list or dict of tensors."""

from __future__ import annotations

from typing import Any

import torch

from lightning_memprof import _native, _storages

_MAX_TENSORS = 64


class FlatBatches:
    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        # The last batch's keys, shapes and types, which the next one is likely to have.
        self._form: list[tuple[object, torch.Size, torch.dtype]] = []
        self._owners = _native.Owners([])
        self._size = 0

    def tag(self, batch: Any) -> int | None:
        """Returns the batch's bytes, or None if it needs the general search."""
        kind = type(batch)
        if kind is torch.Tensor:
            batch = {None: batch}
        elif kind not in (dict, list, tuple) or len(batch) > _MAX_TENSORS:
            return None
        form, addresses = [], []
        try:
            for key, tensor in enumerate(batch) if kind in (list, tuple) else batch.items():
                if type(tensor) is not torch.Tensor or (kind is dict and type(key) is not str):
                    return None
                form.append((key, tensor.shape, tensor.dtype))
                addresses.append(tensor.data_ptr())
        except RuntimeError:
            # It is sparse or nested.
            return None
        if form != self._form:
            self._form = form
            self._size = sum(shape.numel() * dtype.itemsize for _, shape, dtype in form)
            self._owners = _native.Owners([_owner(*each) for each in form])
        return self._size if self._recorder.tag_each(addresses, self._owners) else None


def _owner(key: object, shape: torch.Size, dtype: torch.dtype) -> _native.Owner:
    name = "batch" if key is None else f"batch{_storages.subscript(key)}".encode(errors="replace").decode()
    return _native.Owner("inputs", name, None, shape, str(dtype).removeprefix("torch."))
