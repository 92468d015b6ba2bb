"""A loss, or an argmax, of logits that exist only a few rows at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from lightning_memprof._changes.autocast import Autocast
from lightning_memprof._changes.logits import Inputs, Logits

LOSSES = {each: inspect.signature(each) for each in (functional.cross_entropy, functional.nll_loss)}


@dataclass
class Pieces:
    logits: Logits
    # For each result, its row of the layer's input.
    rows: torch.Tensor
    count: int

    def of(self, inputs: Inputs) -> Iterator[tuple[slice, torch.Tensor, Inputs]]:
        """Each piece's place among the results, its rows, and the layer's inputs for it."""
        dtype, size = self.logits.layer_dtype(), -(-len(self.rows) // self.count)
        hidden, weight, bias = inputs[0].detach().reshape(-1, inputs[0].shape[-1]), inputs[1], inputs[2]
        weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            yield slice(start, start + size), rows, (hidden.index_select(0, rows).to(dtype), weight, bias)

    def linear(self, inputs: Inputs) -> torch.Tensor:
        with torch.autocast(self.rows.device.type, enabled=False):
            return functional.linear(*inputs)

    def joined(self, inputs: Inputs, reduce: Callable[[torch.Tensor, slice], torch.Tensor]) -> torch.Tensor:
        return torch.cat(
            [reduce(self.logits.finish(self.linear(each)), at) for at, _, each in self.of(inputs)]
        )


class _Losses(torch.autograd.Function):
    """Each row's loss. Backward computes each piece again, and adds to one gradient of the weight."""

    @staticmethod
    def forward(
        ctx: Any, pieces: Pieces, loss: Any, at_backward: Callable[[], None], *inputs: Any
    ) -> torch.Tensor:
        ctx.pieces, ctx.loss, ctx.at_backward = pieces, loss, at_backward
        ctx.save_for_backward(*inputs)
        return pieces.joined(inputs, loss)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        differentiate = _with_a_graph if torch.is_grad_enabled() else _piece_by_piece
        gradients = differentiate(ctx.pieces, ctx.loss, inputs, needed, incoming[0])
        ctx.at_backward()
        return None, None, None, *gradients


def _piece_by_piece(
    pieces: Pieces, loss: Any, inputs: Inputs, needed: tuple[bool, ...], incoming: torch.Tensor
) -> list[Any]:
    of_hidden, of_weight, of_bias = (
        each.new_zeros(each.shape) if wanted and each is not None else None
        for each, wanted in zip(inputs, needed, strict=True)
    )
    for at, rows, (hidden, weight, bias) in pieces.of(inputs):
        with torch.enable_grad():
            # A list lets the callee release the piece as soon as it has used it.
            piece = [pieces.linear((hidden.requires_grad_(), weight, bias))]
            edge = get_gradient_edge(piece[0])
            losses = loss(pieces.logits.finish(piece.pop()), at)
        (gradient,) = torch.autograd.grad(losses, [edge], incoming[at])
        with torch.autocast(rows.device.type, enabled=False):
            if of_hidden is not None:
                of_hidden.view(-1, hidden.shape[1]).index_add_(
                    0, rows, (gradient @ weight).to(of_hidden.dtype)
                )
            if of_weight is not None and of_weight.dtype == gradient.dtype:
                of_weight.addmm_(gradient.T, hidden)
            elif of_weight is not None:
                of_weight += gradient.T @ hidden
            if of_bias is not None:
                of_bias += gradient.sum(0)
        del gradient, losses, edge
    return [of_hidden, of_weight, of_bias]


def _with_a_graph(
    pieces: Pieces, loss: Any, inputs: Inputs, needed: tuple[bool, ...], incoming: torch.Tensor
) -> list[Any]:
    """For `create_graph=True`, which would keep every piece anyway."""

    def losses(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        dtype, rows = pieces.logits.layer_dtype(), hidden.reshape(-1, hidden.shape[-1])[pieces.rows]
        whole = pieces.linear((rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)))
        return loss(pieces.logits.finish(whole), slice(None))

    return gradients_of(losses, inputs, needed, incoming)


def gradients_of(
    compute: Callable[..., torch.Tensor], inputs: Inputs, needed: tuple[bool, ...], incoming: torch.Tensor
) -> list[Any]:
    """Runs `compute(*inputs)` inside a backward, and differentiates it."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A tied weight is also behind the layer's input, and that path is not this node's to follow.
        own = [None if each is None else each.view_as(each) for each in inputs]
        wanted = [each for each, is_needed in zip(own, needed, strict=True) if is_needed and each is not None]
        found = iter(torch.autograd.grad(compute(*own), wanted, incoming, create_graph=creates_graph))
    return [next(found) if is_needed else None for is_needed in needed]


def loss(
    function: Any,
    given: dict[str, Any],
    logits: Logits,
    inputs: Inputs,
    count: int,
    at_backward: Callable[[], None],
) -> torch.Tensor | None:
    """The job's own call of one of `LOSSES`, with the `given` arguments. None if it cannot be split."""
    target, reduction, weights = given.pop("target"), given.pop("reduction"), given["weight"]
    is_usual = (
        given["size_average"] is None and given["reduce"] is None and reduction in ("mean", "sum", "none")
    )
    if not (is_usual and logits.is_class_axis(1) and target.dtype is torch.int64):
        return None
    rows = logits.rows.select(1, 0)
    if rows.shape != target.shape or (weights is not None and weights.requires_grad):
        return None
    # The job may refill its buffer of targets before backward.
    targets, autocast = target.flatten().clone(), Autocast([rows.device.type])

    def of_rows(piece: torch.Tensor, at: slice) -> Any:
        with autocast.again():
            return function(piece, targets[at], reduction="none", **given)

    with torch.set_grad_enabled(logits.requires_grad and torch.is_grad_enabled()):
        losses: torch.Tensor = _Losses.apply(
            Pieces(logits, rows.flatten(), count), of_rows, at_backward, *inputs
        )
    if reduction == "none":
        return losses.view(target.shape)
    wide = torch.promote_types(losses.dtype, torch.float32)
    total = losses.sum(dtype=wide)
    if reduction == "mean":
        counted = targets != given["ignore_index"]
        total = total / (counted if weights is None else weights[targets * counted] * counted).sum(dtype=wide)
    return total.to(losses.dtype)


def argmax(
    logits: Logits, inputs: Inputs, count: int, dim: Any = None, keepdim: bool = False, axis: Any = None
) -> torch.Tensor | None:
    dim = axis if dim is None else dim
    if not logits.is_class_axis(dim):
        return None
    rows = logits.rows.narrow(dim, 0, 1) if keepdim else logits.rows.select(dim, 0)
    with torch.no_grad():
        return (
            Pieces(logits, rows.flatten(), count)
            .joined(inputs, lambda piece, _: piece.argmax(1))
            .view(rows.shape)
        )
