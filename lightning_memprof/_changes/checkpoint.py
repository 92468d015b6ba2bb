"""`checkpoint=PATTERN`: a module's call saves nothing for backward, and runs again when backward needs it.

The graph is that of the first run, so the gradients have the same bits if the second run saves the same
tensors. `torch.utils.checkpoint` rewinds only torch's generators, and lets no caller see those tensors. Here
the second run starts from a snapshot. A module's first calls are also audited: the two runs are compared.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from lightning_memprof._changes import nested
from lightning_memprof._changes.holders import Search
from lightning_memprof._changes.samples import Sample, is_plain
from lightning_memprof._changes.snapshot import Snapshot, UnfaithfulError
from lightning_memprof._internals import deepspeed as deepspeed_internals
from lightning_memprof._internals import torch as torch_internals

_HIDDEN_STATE = (
    "It may depend on state that cannot be rewound, such as an iterator or a setting of the process"
)


class Checkpoint:
    """Takes the place of one module's `forward`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.search = Search()
        # The names of the tensors that forward changes in place.
        self.changing: set[str] = set()
        # A call that saves another number of tensors has run other code, and calls for another audit.
        self.audited_counts: set[int] = set()
        self.audits = True

    def __call__(
        self, module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.audits and _is_lazy(module):
            return forward(*args, **kwargs)
        try:
            return _Call(self, forward, module, (args, kwargs)).run(args, kwargs)
        except UnfaithfulError as cause:
            raise self.error(cause) from None

    def error(self, cause: UnfaithfulError) -> RuntimeError:
        return RuntimeError(
            f"{self.path} cannot be checkpointed without changing what the job learns: {cause}. "
            "Leave it out of the pattern, or name modules inside or around it."
        )


def _is_lazy(module: torch.nn.Module) -> bool:
    """A lazy layer's first call makes its weights, which must not happen twice."""
    return any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


class _Slot:
    """What autograd keeps in place of a saved tensor."""

    __slots__ = ("__weakref__", "layout", "sample", "tensor")

    def __init__(self, tensor: torch.Tensor, *, audits: bool) -> None:
        self.layout = _layout(tensor)
        # A kernel's workspace or statistics may be uninitialized in part. Those need no gradient.
        is_defined = tensor.requires_grad or tensor.dtype is torch.bool
        self.sample = Sample(tensor) if audits and is_defined and is_plain(tensor) else None
        self.tensor: torch.Tensor | None = None


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


class _AllSavedError(Exception):
    """Ends the second run at the last tensor that backward needs."""


class _Call:
    """Only autograd's nodes refer to it, so it goes with the last of them."""

    def __init__(
        self, checkpoint: Checkpoint, forward: Callable[..., Any], module: torch.nn.Module, arguments: Any
    ) -> None:
        self._checkpoint, self._forward, self._audits = checkpoint, forward, checkpoint.audits
        self._snapshot = Snapshot(
            module, arguments, checkpoint.search, checkpoint.changing, audits=self._audits
        )
        self._slots: list[weakref.ref[_Slot]] = []
        # None until an audited forward has ended. A forward that differentiates is recomputed before that.
        self._results: list[Sample] | None = None
        self._may_run_again = True
        # Under ZeRO-3, a second run that went on to its end would release weights that backward is using.
        self._compares_results = self._audits and not deepspeed_internals.are_partitioned(module.parameters())

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with saved_tensors_hooks(self._pack, self._unpack):
            result = self._forward(*args, **kwargs)
        self._snapshot.forward_ended()
        checkpoint = self._checkpoint
        if self._compares_results:
            self._results = [Sample(tensor) for tensor in _results(result)]
        checkpoint.audits = bool(self._slots) and len(self._slots) not in checkpoint.audited_counts
        return result

    def _pack(self, tensor: torch.Tensor) -> _Slot | torch.Tensor:
        slot = _Slot(tensor, audits=self._audits)
        self._slots.append(weakref.ref(slot))
        # A plain backward sees what has been written to a buffer since, as to BatchNorm's statistics.
        return tensor.detach() if self._snapshot.has_buffer(tensor) else slot

    def _unpack(self, slot: _Slot | torch.Tensor) -> torch.Tensor:
        if isinstance(slot, torch.Tensor):
            return slot
        if slot.tensor is None:
            try:
                self._recompute()
            except UnfaithfulError as cause:
                raise self._checkpoint.error(cause) from None
        tensor = slot.tensor
        assert tensor is not None
        # A node releases its slots when it has run, unless the graph is retained.
        if self._may_run_again:
            slot.tensor = None
        return tensor

    def _recompute(self) -> None:
        waiting = self._slots[::-1]

        def fill(tensor: torch.Tensor) -> torch.Tensor:
            if not waiting:
                raise UnfaithfulError(f"its second run saves more tensors than the first. {_HIDDEN_STATE}")
            if (slot := waiting.pop()()) is not None:
                if slot.layout != _layout(tensor) or not (slot.sample is None or slot.sample.matches(tensor)):
                    raise UnfaithfulError(
                        f"its second run saves other tensors than the first. {_HIDDEN_STATE}"
                    )
                slot.tensor, slot.sample = tensor.detach(), None
            if not waiting and self._results is None:
                raise _AllSavedError
            return tensor.detach()

        with suppress(_AllSavedError), torch.enable_grad(), self._snapshot.rewound() as (args, kwargs):
            with saved_tensors_hooks(fill, lambda tensor: tensor):
                results = _results(self._forward(*args, **kwargs))
            first = self._results or []
            if waiting or len(results) != len(first) or not all(map(Sample.matches, first, results)):
                raise UnfaithfulError(f"its second run gives another result than the first. {_HIDDEN_STATE}")
        if self._audits:
            self._results = None
            self._checkpoint.audited_counts.add(len(self._slots))
            self._checkpoint.audits = False
        if not torch_internals.backward_keeps_graph():
            self._may_run_again = False
            self._snapshot.forget_state()


def _results(result: Any) -> list[torch.Tensor]:
    """A cache among them also has the other layers' tensors, which the second run lacks."""
    items = (
        result.values()
        if isinstance(result, dict)
        else result
        if isinstance(result, tuple | list)
        else [result]
    )
    found = (
        leaf
        for item in items
        if isinstance(item, torch.Tensor | tuple | list)
        for leaf in nested.leaves(item)
    )
    return [each for each in found if isinstance(each, torch.Tensor) and is_plain(each)]
