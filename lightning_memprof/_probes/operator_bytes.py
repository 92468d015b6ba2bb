"""Estimates the bytes that one call of an operator reads and writes, from its tensors' sizes.

By default an operator reads each input once and writes each output once. Its schema says which
arguments it changes. The tables list the operators that touch less than that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVE_NOTHING = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided record_stream"
    " _efficientzerotensor _resize_output_ set_data"
)
# These return a number, and still read their input. Others without a tensor result are queries.
_READ_FOR_A_NUMBER = _names("_local_scalar_dense equal allclose is_nonzero")
# These replace their first argument without reading it.
_OVERWRITE = _names(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_"
    " _foreach_zero_ _foreach_copy_"
)
# These take `self` for its shape alone.
_SHAPE_ONLY = _names(
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full"
    " nll_loss_backward nll_loss2d_backward max_pool2d_with_indices_backward avg_pool2d_backward"
    " max_pool3d_with_indices_backward avg_pool3d_backward _adaptive_avg_pool2d_backward"
    " _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward"
)
# These read as many elements of their first argument as they return.
_LOOK_UP = _names("embedding index_select index _unsafe_index gather take masked_select")
# These read one element, or one row, of their first argument for each entry of their second.
_ONE_EACH = _names("nll_loss_forward nll_loss2d_forward")
_ROW_EACH = _names("_embedding_bag _embedding_bag_forward_only")
# These change their first argument only where their indices point.
_SCATTER = _names("scatter_ scatter_add_ scatter_reduce_ index_add_ index_copy_ index_reduce_ put_")
_SCATTER_WITHOUT_READING = _names("scatter_ index_copy_")
_INDEX_PUT = _names("index_put_ _index_put_impl_")


class Access(NamedTuple):
    device: torch.device
    read: int
    written: int


class _Signature(NamedTuple):
    name: str
    # Each argument's name, whether it is changed, and whether it is a destination such as `out=`.
    arguments: tuple[tuple[str, bool, bool], ...]
    moves_nothing: bool


@functools.cache
def _signature(operator: Any) -> _Signature:
    schema = torch_internals.schema(operator)
    name = schema.name.partition("::")[2]
    arguments = tuple(
        (
            argument.name,
            changed := bool(argument.alias_info and argument.alias_info.is_write),
            changed and argument.kwarg_only,
        )
        for argument in schema.arguments
    )
    return _Signature(name, arguments, name in _MOVE_NOTHING or torch.Tag.inplace_view in operator.tags)


def accesses(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Access]:
    name, arguments, moves_nothing = _signature(operator)
    if moves_nothing:
        return []
    values = [
        args[index] if index < len(args) else kwargs.get(key) for index, (key, *_) in enumerate(arguments)
    ]
    given = [list(_tensors(value)) for value in values]
    given_storages = {storages.address(tensor) for tensors in given for tensor in tensors}
    # A result in an argument's storage is a view of it, or that argument changed in place.
    made = [tensor for tensor in _tensors(result) if storages.address(tensor) not in given_storages]
    changes = any(changed for _, changed, _ in arguments)
    if not (made or changes or name in _READ_FOR_A_NUMBER):
        return []
    found = [Access(tensor.device, 0, _touched(tensor)) for tensor in made]
    already_read = set()
    for index, ((key, changed, destination), tensors) in enumerate(zip(arguments, given, strict=True)):
        first = index == 0
        unread = (
            destination or (key == "self" and name in _SHAPE_ONLY) or (first and _overwrites(name, values))
        )
        for tensor in tensors:
            size = _touched(tensor)
            if first and (elements := _elements_reached(name, values, result)) is not None:
                size = min(size, elements * tensor.element_size())
            # `x * x` reads `x` once.
            identity = (tensor.data_ptr(), size, tensor.stride())
            read = 0 if unread or identity in already_read else size
            if read:
                already_read.add(identity)
            found.append(Access(tensor.device, read, size if changed else 0))
    return found


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield from (
            part for part in storages.dense_parts(value) if storages.address(part) and not part.is_nested
        )
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _touched(tensor: torch.Tensor) -> int:
    """A broadcast dimension is read once, and so is an element that windows share."""
    distinct, span = 1, 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        distinct *= size if stride else min(size, 1)
        span += (size - 1) * stride
    return max(min(distinct, span), 0) * tensor.element_size()


def _overwrites(name: str, values: list[Any]) -> bool:
    accumulates = len(values) > 3 and values[3]
    return not accumulates if name in _INDEX_PUT else name in _OVERWRITE or name in _SCATTER_WITHOUT_READING


def _elements_reached(name: str, values: list[Any], result: Any) -> int | None:
    """How many elements of its first argument an indexing operator touches, at most."""
    elements: int | None = None
    if name in _LOOK_UP:
        elements = result.numel()
    elif name in _ONE_EACH:
        elements = values[1].numel()
    elif name in _ROW_EACH:
        elements = values[1].numel() * values[0].shape[-1]
    elif name in _SCATTER:
        elements = max(value.numel() for value in values[1:] if isinstance(value, torch.Tensor))
    elif name in _INDEX_PUT:
        elements = _elements_indexed(values[0], values[1])
    return elements


def _elements_indexed(target: torch.Tensor, indices: list[torch.Tensor | None]) -> int | None:
    used = [(dimension, index) for dimension, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for _, index in used):
        # Counting a mask's entries would run a kernel and wait for it.
        return None
    slice_elements = target.numel()
    for dimension, _ in used:
        slice_elements //= max(target.shape[dimension], 1)
    picks: int = torch.broadcast_shapes(*(index.shape for _, index in used)).numel()
    return picks * slice_elements
