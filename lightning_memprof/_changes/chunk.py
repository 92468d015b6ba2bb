"""`chunk=N`: the model's head and the job's own cross-entropy run on a few rows at a time.

The head returns a tensor that has no values yet. Casts, scales and reshapes of it are noted, and a loss then
runs in pieces. Any other use computes the whole tensor, with the calls that the job made.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lightning_memprof import _faults
from lightning_memprof._changes import nested, pieces
from lightning_memprof._changes.logits import Inputs, Logits
from lightning_memprof._internals import torch as torch_internals

# These say nothing of a tensor's values or its layout.
_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "requires_grad"}
_DESCRIPTIONS |= {"is_cuda", "is_cpu", "is_sparse", "is_nested", "is_floating_point", "is_complex", "hash"}


def heads(modules: Iterable[tuple[str, torch.nn.Module]]) -> list[tuple[str, torch.nn.Module]]:
    """The widest linear layers, apart from those that only widen for a sibling, as in an MLP."""
    layers = [
        (path, each, vars(each).get("in_features", 0), vars(each).get("out_features", 0))
        for path, each in modules
        if type(each).forward is torch.nn.Linear.forward
    ]
    narrowed = {(_parent(path), before) for path, _, before, after in layers if before > after}
    widths = [
        (path, each, after) for path, each, _, after in layers if (_parent(path), after) not in narrowed
    ]
    widest = max((width for _, _, width in widths), default=0)
    return [(path, each) for path, each, width in widths if width == widest > 1]


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


class Chunk:
    """Takes the place of one head's `forward`."""

    def __init__(self, path: str, count: int, pending: weakref.WeakSet[HeadCall]) -> None:
        """`pending` has the calls of all the model's heads whose results are not computed yet."""
        self.path, self.count, self.pending = path, count, pending
        self.has_warned = False

    def __call__(
        self, head: torch.nn.Linear, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if len(args) != 1 or kwargs:
            return forward(*args, **kwargs)
        hidden, weight = args[0], head.weight
        is_plain = {type(hidden), type(weight)} <= {torch.Tensor, torch.nn.Parameter} and not hidden.is_nested
        is_valid = is_plain and hidden.dim() > 1 and hidden.numel() and hidden.shape[-1] == weight.shape[-1]
        if not (is_valid and (hidden.requires_grad or weight.requires_grad)):
            return forward(hidden)
        return HeadCall(self, (hidden, weight, head.bias)).defer(Logits.of_layer(hidden, weight))


class HeadCall:
    """The inputs of one call of a head, and the tensors that stand for its result and what is made of it."""

    def __init__(self, chunk: Chunk, inputs: Inputs) -> None:
        self.chunk, self._inputs = chunk, inputs
        self._versions = [None if each is None else torch_internals.version_of(each) for each in inputs]
        self._tensors: list[weakref.ref[Deferred]] = []
        chunk.pending.add(self)

    def defer(self, logits: Logits) -> Deferred:
        with torch.set_grad_enabled(logits.requires_grad):
            tensor: Deferred = _Link.apply(self, logits, *self._inputs)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def inputs(self) -> Inputs:
        versions = [None if each is None else torch_internals.version_of(each) for each in self._inputs]
        if not self._inputs[1].untyped_storage().nbytes():
            cause = "FSDP has released its weight before the loss. Keep it in the unit that computes the loss"
        elif versions != self._versions:
            cause = "its input or its weight was changed in place before its result was used"
        else:
            return self._inputs
        raise RuntimeError(f"chunk={self.chunk.count} cannot be applied to {self.chunk.path}: {cause}.")

    def compute(self, *, with_graph: bool = True) -> None:
        """All at once, so that views share their memory and a change in place reaches what it would have."""
        known: dict[Logits, torch.Tensor] = {}
        for tensor in [reference() for reference in self._tensors]:
            if tensor is not None:
                tensor.value = tensor.logits.whole(self.inputs(), known, with_graph=with_graph)
                tensor.call = None
        self._tensors.clear()
        self.chunk.pending.discard(self)

    def warn(self, name: str) -> None:
        if not self.chunk.has_warned:
            self.chunk.has_warned = True
            message = (
                "lightning-memprof: chunk=%d saves less than it could, since %s needs the whole result of %s."
            )
            _faults.log.warning(message, self.chunk.count, name, self.chunk.path)


def _compute_what_is_left(pending: weakref.WeakSet[HeadCall], own: weakref.ref[HeadCall]) -> None:
    """Logits that outlive backward may be read after the optimizer's step, too late to compute them."""
    for call in list(pending):
        call.compute(with_graph=call is not own() or torch_internals.backward_keeps_graph())


class _Link(torch.autograd.Function):
    """Gives a deferred tensor a gradient, for what takes it as it is: a custom Function, or TorchScript."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, logits: Logits, *inputs: Any) -> Deferred:
        ctx.call, ctx.logits = call, logits
        tensor = torch_internals.tensor_without_values(
            Deferred, logits.rows.shape, logits.dtype, logits.rows.device
        )
        tensor.call, tensor.logits = call, logits
        return tensor

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        def whole(*inputs: Any) -> Any:
            return ctx.logits.whole(inputs, {}, with_graph=True)

        return (
            None,
            None,
            *pieces.gradients_of(whole, ctx.call.inputs(), ctx.needs_input_grad[2:], incoming[0]),
        )


class Deferred(torch.Tensor):
    logits: Logits
    # None once `value` is set.
    call: HeadCall | None
    value: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "").strip("_")
        name = func.__name__ if func.__name__.endswith("_") and not func.__name__.endswith("__") else name
        deferred = [each for each in nested.leaves((args, kwargs)) if type(each) is cls]
        with torch_internals.without_subclasses():
            # A custom Function that returns such a tensor has given it a graph that `logits` lacks.
            is_adopted = any(each.requires_grad and not each.logits.requires_grad for each in deferred)
            if is_adopted or not deferred or (name in _DESCRIPTIONS and deferred[0].call is not None):
                return func(*args, **kwargs)
        first = deferred[0]
        if len(deferred) == 1 and first.call is not None:
            result = first._without_computing(first.call, name, func, args, kwargs)
            if result is not None:
                return result
        for each in deferred:
            if each.call is not None:
                each.call.warn(name)
                each.call.compute()
        args, kwargs = nested.mapped(
            (args, kwargs), lambda each, _: each.value if type(each) is cls else each
        )
        return func(*args, **kwargs)

    def _without_computing(self, call: HeadCall, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        chunk = call.chunk
        if func in pieces.LOSSES:
            bound = pieces.LOSSES[func].bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.arguments.pop("input") is not self:
                return None
            at_backward = functools.partial(_compute_what_is_left, chunk.pending, weakref.ref(call))
            return pieces.loss(func, bound.arguments, self.logits, call.inputs(), chunk.count, at_backward)
        if not args or args[0] is not self:
            return None
        if name == "argmax" and "out" not in kwargs:
            return pieces.argmax(self.logits, call.inputs(), chunk.count, *args[1:], **kwargs)
        logits = self.logits.after(name, func, args[1:], kwargs)
        return None if logits is None else self if logits is self.logits else call.defer(logits)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """This is below autograd, where no graph can be made. So what it computes is not kept."""

        def values(each: Any, _: str) -> Any:
            if type(each) is not cls:
                return each
            if each.call is None:
                return each.value.detach()
            return each.logits.whole(each.call.inputs(), {}, with_graph=False)

        args, kwargs = nested.mapped((args, kwargs or {}), values)
        return func(*args, **kwargs)
