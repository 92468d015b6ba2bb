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
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_memprof import _faults
from lightning_memprof._changes import nested, pieces
from lightning_memprof._changes.logits import Inputs, Logits
from lightning_memprof._internals import torch as torch_internals

# These say nothing of a tensor's values or its layout.
_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "requires_grad"}
_DESCRIPTIONS |= {"is_cuda", "is_cpu", "is_sparse", "is_nested", "is_floating_point", "is_complex", "hash"}
_DESCRIPTIONS |= {"grad_fn"}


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

    def __init__(self, name: str, count: int, model: object) -> None:
        """`model` is the same for all the heads of one model."""
        self.name, self.count, self.model = name, count, model
        self.has_warned = False
        _watch_optimizers()

    def error(self, cause: str) -> RuntimeError:
        return RuntimeError(f"chunk={self.count} cannot be applied to {self.name}: {cause}.")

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
        self.chunk, self._inputs, self.weight = chunk, inputs, inputs[1]
        self._versions = [None if each is None else torch_internals.version_of(each) for each in inputs]
        self._tensors: list[weakref.ref[Deferred]] = []
        # A loss has run in pieces, so its gradient will not pass through these tensors.
        self.has_loss = False
        # FSDP has hooked one of them, and must hear of any later loss's backward.
        self.is_hooked = False
        _pending.add(self)

    def defer(self, logits: Logits) -> Deferred:
        with torch.set_grad_enabled(logits.requires_grad):
            tensor: Deferred = _Link.apply(self, logits, *self._inputs)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def inputs(self) -> Inputs:
        if not self.weight.untyped_storage().nbytes():
            raise self.chunk.error("FSDP has released its weight before the loss. Keep it in the loss's unit")
        if self._versions != [
            None if each is None else torch_internals.version_of(each) for each in self._inputs
        ]:
            raise self.chunk.error("its input or its weight was changed in place before its result was used")
        return self._inputs

    def compute(self, *, with_graph: bool = True) -> None:
        """All at once, so that views share their memory and a change in place reaches what it would have."""
        known: dict[Logits, torch.Tensor] = {}
        for tensor in [reference() for reference in self._tensors]:
            if tensor is not None and tensor.value is None:
                tensor.value = tensor.logits.whole(self.inputs(), known, with_graph=with_graph)
                for hook in tensor.hooks if tensor.value.requires_grad else ():
                    tensor.value.register_hook(hook)
                tensor.call = None
        self._tensors.clear()
        _pending.discard(self)

    def warn(self, use: str) -> None:
        chunk = self.chunk
        if not chunk.has_warned:
            chunk.has_warned = True
            message = "lightning-memprof: chunk=%d saves less than it could: %s needs the logits of %s whole."
            _faults.log.warning(message, chunk.count, use, chunk.name)


# The calls whose results are not computed yet. They must be before the weights change.
_pending: weakref.WeakSet[HeadCall] = weakref.WeakSet()


def _after_a_backward(model: object, own: weakref.ref[HeadCall]) -> None:
    for call in list(_pending):
        if call.chunk.model is model:
            call.compute(with_graph=call is not own() or torch_internals.backward_keeps_graph())


@functools.cache
def _watch_optimizers() -> None:
    """A fused optimizer leaves a weight's version as it is, so `inputs` would not notice its step."""

    def before_a_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for call in list(_pending):
            if any(each is call.weight for group in optimizer.param_groups for each in group["params"]):
                call.compute()

    register_optimizer_step_pre_hook(before_a_step)


class _Link(torch.autograd.Function):
    """A deferred tensor's own node, to which a custom Function or TorchScript attaches its own."""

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

        gradients = pieces.gradients_of(whole, ctx.call.inputs(), ctx.needs_input_grad[2:], incoming[0])
        return None, None, *gradients


class Deferred(torch.Tensor):
    """Once it has a value with a graph of its own, it has no `call`, and every use goes to that value.

    TorchScript asks for its values below autograd. It then has both, and only wraps those values.
    """

    logits: Logits
    call: HeadCall | None
    value: torch.Tensor | None = None
    hooks: tuple[Any, ...] = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        deferred = [each for each in nested.leaves((args, kwargs)) if type(each) is cls]
        is_wrapper = any(each.call is not None and each.value is not None for each in deferred)
        if is_wrapper or not deferred or (name in _DESCRIPTIONS and deferred[0].call is not None):
            with torch_internals.without_subclasses():
                return func(*args, **kwargs)
        first, in_function = deferred[0], torch_internals.is_in_a_custom_function()
        # What a custom Function returns gets that Function's gradient, which a deferred tensor would bypass.
        if len(deferred) == 1 and first.call is not None and not in_function:
            result = first._without_computing(first.call, name, func, args, kwargs)
            if result is not None:
                return result
        for each in deferred:
            if each.call is not None:
                if each.call.has_loss and (
                    name in ("register_hook", "retain_grad") or func is torch.autograd.grad
                ):
                    raise each.call.chunk.error(
                        f"{name}() asks for the logits' gradient, which exists only in pieces"
                    )
                each.call.warn("a custom Function" if in_function else f"`{name}`")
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
            if bound.arguments.pop("input") is not self or call.is_hooked:
                return None
            at_backward = functools.partial(_after_a_backward, chunk.model, weakref.ref(call))
            loss = pieces.loss(func, bound.arguments, self.logits, call.inputs(), chunk.count, at_backward)
            call.has_loss |= loss is not None and loss.requires_grad
            return loss
        if not args or args[0] is not self:
            return None
        if name == "argmax" and "out" not in kwargs:
            return pieces.argmax(self.logits, call.inputs(), chunk.count, *args[1:], **kwargs)
        if name == "register_hook" and len(args) == 2:
            return self._take_hook(call, args[1])
        logits = self.logits.after(name, func, args[1:], kwargs)
        return None if logits is None else self if logits is self.logits else call.defer(logits)

    def _take_hook(self, call: HeadCall, hook: Any) -> Any:
        """Fabric and FSDP hook all that a model returns. Fabric only checks who has called backward."""
        home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
        is_fabrics = home.startswith(("lightning.fabric.", "lightning_fabric."))
        if not (is_fabrics or (home.startswith("torch.distributed.") and call.has_loss)):
            return None
        call.is_hooked |= not is_fabrics
        self.hooks += (hook,)
        with torch_internals.without_subclasses():
            return self.register_hook(hook)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def values(each: Any, _: str) -> Any:
            if type(each) is not cls:
                return each
            if each.value is None:
                assert each.call is not None
                each.value = each.logits.whole(each.call.inputs(), {}, with_graph=False)
            return each.value.detach()

        args, kwargs = nested.mapped((args, kwargs or {}), values)
        return func(*args, **kwargs)


def _name_of(function: Any) -> str:
    """It is "shape" for that property, "mul" for `__mul__`, and "mul_" for the method that works in place."""
    name: str = (function.__self__ if function.__name__ == "__get__" else function).__name__
    return name[2:-2] if name.startswith("__") else name
