"""Describes a linear layer's result, and what has been done to it, without computing it.

It can then be computed a few rows at a time, or whole with the job's own calls.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from lightning_memprof._changes.autocast import Autocast

Operation = Callable[[torch.Tensor], torch.Tensor]
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

_CASTS = {"bfloat16", "double", "float", "half", "to", "type", "type_as"}
_ARITHMETIC = {"add", "div", "mul", "sub", "truediv", "true_divide", "radd", "rmul", "tanh", "neg"}
_KEEP_VALUES = {"clone", "contiguous", "detach"}
_RESHAPES = {"flatten", "reshape", "view"}
_VIEWS = {"getitem", "movedim", "narrow", "permute", "squeeze", "swapaxes", "transpose", "unsqueeze"}


@dataclass(eq=False)
class Logits:
    # It has the tensor's shape. Each element is the number of its row of the layer's input, so the stride
    # is 0 along the classes.
    rows: torch.Tensor
    dtype: torch.dtype
    requires_grad: bool
    parent: Logits | None = None
    # The job's call, and the same on a matrix of some rows. That is None if the call only moves rows.
    on_whole: Operation | None = None
    on_rows: Operation | None = None
    autocast: Autocast = field(init=False)

    def __post_init__(self) -> None:
        self.autocast = Autocast([self.rows.device.type])

    @classmethod
    def of_layer(cls, hidden: torch.Tensor, weight: torch.Tensor) -> Logits:
        kind, sides = hidden.device.type, hidden.shape[:-1]
        is_cast = torch.is_autocast_enabled(kind) and weight.dtype is not torch.float64
        rows = torch.arange(sides.numel(), device=hidden.device).view(*sides, 1).expand(*sides, len(weight))
        return cls(rows, torch.get_autocast_dtype(kind) if is_cast else weight.dtype, requires_grad=True)

    def is_class_axis(self, axis: object) -> bool:
        rows = self.rows
        return (
            type(axis) is int
            and -rows.dim() <= axis < rows.dim()
            and _class_axes(rows) == [axis % rows.dim()]
        )

    def layer_dtype(self) -> torch.dtype:
        return self.dtype if self.parent is None else self.parent.layer_dtype()

    def whole(self, inputs: Inputs, known: dict[Logits, torch.Tensor], *, with_graph: bool) -> torch.Tensor:
        if self not in known:
            before = None if self.parent is None else self.parent.whole(inputs, known, with_graph=with_graph)
            with torch.set_grad_enabled(with_graph and self.requires_grad), self.autocast.again():
                known[self] = (
                    self.on_whole(before)
                    if self.on_whole and before is not None
                    else functional.linear(*inputs)
                )
        return known[self]

    def finish(self, piece: torch.Tensor) -> torch.Tensor:
        """From some rows of the layer's result."""
        chain: list[Logits] = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        for each in reversed(chain):
            if each.on_rows is not None:
                with each.autocast.again():
                    piece = each.on_rows(piece)
        return piece

    def after(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Logits | None:
        """The result of `function(self, *args, **kwargs)`. None if that needs the whole tensor."""
        if "out" in kwargs:
            return None
        if name in _CASTS:
            probe = self._probe()
            cast = function(probe, *args, **kwargs)
            if (
                not isinstance(cast, torch.Tensor)
                or cast.device != probe.device
                or not cast.is_floating_point()
            ):
                return None
            dtype = cast.dtype
            return self if cast is probe else self._by_rows(lambda each: each.to(dtype, copy=True))
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if name in _ARITHMETIC and tensors:
            return (
                self._with_operand(function, args[0], kwargs)
                if len(tensors) == 1 and args and args[0] is tensors[0]
                else None
            )

        def call(tensor: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = function(tensor, *args, **kwargs)
            return result

        if name in _ARITHMETIC:
            return self._by_rows(call)
        if name == "log_softmax" and self.is_class_axis(args[0] if args else kwargs.get("dim")):
            wanted = kwargs.get("dtype", args[1] if len(args) > 1 else None)
            return self._by_rows(lambda each: each.log_softmax(1, dtype=wanted), call)
        if name in _KEEP_VALUES:
            return self._moved(self.rows, call, detaches=name == "detach")
        if name in _RESHAPES:
            return self._reshaped(call)
        if name == "getitem" and any(isinstance(each, torch.Tensor | list) for each in _as_tuple(args[0])):
            return self._selected(_as_tuple(args[0]))
        return self._moved(call(self.rows), call) if name in _VIEWS and not tensors else None

    def _probe(self) -> torch.Tensor:
        classes = self.rows.shape[_class_axes(self.rows)[0]]
        return torch.empty((0, classes), dtype=self.dtype, device=self.rows.device)

    def _by_rows(self, on_rows: Operation, on_whole: Operation | None = None) -> Logits:
        requires_grad = self.requires_grad and torch.is_grad_enabled()
        return Logits(
            self.rows, on_rows(self._probe()).dtype, requires_grad, self, on_whole or on_rows, on_rows
        )

    def _moved(self, rows: torch.Tensor, on_whole: Operation, *, detaches: bool = False) -> Logits | None:
        if [rows.shape[axis] for axis in _class_axes(rows)] != [self._probe().shape[1]] or not rows.numel():
            return None
        requires_grad = self.requires_grad and torch.is_grad_enabled() and not detaches
        return Logits(rows, self.dtype, requires_grad, self, on_whole)

    def _with_operand(
        self, function: Callable[..., Any], other: torch.Tensor, kwargs: dict[str, Any]
    ) -> Logits | None:
        """A scale, or a bias for each class, that is not trained."""
        is_per_class = (
            self.is_class_axis(-1) and 0 < other.dim() <= self.rows.dim() and other.shape[-1] == other.numel()
        )
        if other.requires_grad or type(other) is not torch.Tensor or not (other.dim() == 0 or is_per_class):
            return None
        operand = other.flatten().clone() if is_per_class else other.clone()
        return self._by_rows(lambda each: function(each, operand, **kwargs))

    def _reshaped(self, call: Operation) -> Logits | None:
        result = call(torch.empty(self.rows.shape, dtype=self.dtype, device="meta"))
        if (
            not self.is_class_axis(-1)
            or result.shape[-1:] != self.rows.shape[-1:]
            or result.dtype != self.dtype
        ):
            return None
        return self._moved(self.rows[..., 0].reshape(*result.shape[:-1], 1).expand(result.shape), call)

    def _selected(self, index: tuple[Any, ...]) -> Logits | None:
        """By masks or indices, such as `logits[labels != -100]`."""
        if not self.is_class_axis(-1) or not all(
            isinstance(each, torch.Tensor | slice | int) for each in index
        ):
            return None
        index = tuple(each.clone() if isinstance(each, torch.Tensor) else each for each in index)
        is_mask = [
            isinstance(each, torch.Tensor) and each.dtype in (torch.bool, torch.uint8) for each in index
        ]
        sides = sum(each.dim() if mask else 1 for each, mask in zip(index, is_mask, strict=True))
        if sides >= self.rows.dim() + (type(index[-1]) is slice and index[-1] == slice(None)):
            return None
        rows = self.rows[..., :1][index]
        return self._moved(rows.expand(*rows.shape[:-1], self.rows.shape[-1]), lambda each: each[index])


def _class_axes(rows: torch.Tensor) -> list[int]:
    return [axis for axis in range(rows.dim()) if rows.stride(axis) == 0 and rows.shape[axis] > 1]


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)
