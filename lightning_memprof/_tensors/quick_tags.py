"""The quick ways to tag what comes and goes in every step. Each says when it does not apply.

On a small model these are a large part of the profiler's cost, most of it in misses of the processor's
cache. So they touch as few objects as they can.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages

_MAX_BATCH_TENSORS = 64


class Slot(NamedTuple):
    """Where a parameter is. A weak reference to the tensor would make `torch.utils.swap_tensors` fail."""

    module: weakref.ref[torch.nn.Module]
    key: str
    gradient_name: str
    path: str

    def parameter(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else torch_internals.own_parameters(module).get(self.key)


class Gradients:
    """For gradients that each have a block to themselves, as they did before."""

    def __init__(self, recorder: _native.Recorder, optimizers: Callable[[], Sequence[Any]]) -> None:
        self._recorder = recorder
        self._optimizers = optimizers
        # The optimizers are about to read their parameters' gradients, so reading them first is
        # nearly free. The others are reached through their modules.
        self._optimized: list[int] = []
        self._others: list[Slot] = []
        self._owners = _native.OwnerList([])

    def learn(self, slots: Sequence[Slot], owners: Mapping[str, _native.Owner]) -> None:
        """`owners` has the gradients that have been seen, by name."""
        self._optimized = list(map(id, self._parameters()))
        by_identity = {id(slot.parameter()): slot for slot in slots}
        optimized = [by_identity.pop(identity, None) for identity in self._optimized]
        self._others = list(by_identity.values())
        self._owners = _native.OwnerList(
            [slot and owners.get(slot.gradient_name) for slot in (*optimized, *self._others)]
        )

    def tag(self) -> bool:
        parameters = self._parameters()
        if list(map(id, parameters)) != self._optimized:
            return False
        try:
            addresses = [None if (each := one.grad) is None else each.data_ptr() for one in parameters]
            for slot in self._others:
                gradient = gradient_of(slot.parameter())
                addresses.append(None if gradient is None else gradient.data_ptr())
        except (AttributeError, RuntimeError):
            return False
        return self._recorder.tag_each(addresses, self._owners)

    def _parameters(self) -> list[Any]:
        parameters = []
        for optimizer in self._optimizers():
            # In a wrapper, `param_groups` can be a property.
            for group in vars(optimizer).get("param_groups", ()):
                parameters += group["params"]
        return parameters


def gradient_of(parameter: torch.Tensor | None) -> torch.Tensor | None:
    return parameter.grad if parameter is not None and parameter.is_leaf else None


class Inputs:
    """For a tensor, or a plain tuple, list or dict of tensors."""

    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        # The last batch's keys, shapes and types, which the next one is likely to have.
        self._form: list[tuple[object, torch.Size, torch.dtype]] = []
        self._owners = _native.OwnerList([])
        self._size = 0

    def tag(self, batch: Any) -> int | None:
        """Returns the batch's bytes."""
        kind = type(batch)
        if kind is torch.Tensor:
            batch = {None: batch}
        elif (kind is not dict and kind is not list and kind is not tuple) or len(batch) > _MAX_BATCH_TENSORS:
            return None
        form, addresses = [], []
        try:
            for key, tensor in batch.items() if type(batch) is dict else enumerate(batch):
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
            self._owners = _native.OwnerList([_input(*each) for each in form])
        return self._size if self._recorder.tag_each(addresses, self._owners) else None


def _input(key: object, shape: torch.Size, dtype: torch.dtype) -> _native.Owner:
    name = "batch" if key is None else f"batch{storages.subscript(key)}".encode(errors="replace").decode()
    return _native.Owner("inputs", name, None, shape, str(dtype).removeprefix("torch."))
