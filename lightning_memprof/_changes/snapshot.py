"""What a module and its arguments were before one call, so that the call can be run again from there.

The second run gets that state in place of the present one, and whatever it changes is undone.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_memprof._changes import generators, nested
from lightning_memprof._changes.autocast import Autocast
from lightning_memprof._changes.holders import Search
from lightning_memprof._changes.samples import Sample, is_plain
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals import transformers as transformers_internals

# BatchNorm's kernel, and any write through `.data`, leave a tensor's version as it is. So a buffer up to this
# size is copied in every call. A larger one is copied if an audited call has seen it change.
_SMALL_BUFFER_BYTES = 1 << 16


class UnfaithfulError(Exception):
    """A second run would not be the first one. The text is a clause that says why."""


class _Kept:
    """A tensor that the call can read."""

    __slots__ = ("copy", "is_buffer", "name", "requires_grad", "sample", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, name: str, *, is_buffer: bool) -> None:
        self.tensor, self.name, self.is_buffer = tensor, name, is_buffer
        self.version, self.requires_grad = torch_internals.version_of(tensor), tensor.requires_grad
        self.copy: torch.Tensor | None = None
        self.sample: Sample | None = None

    def is_small_buffer(self) -> bool:
        return self.is_buffer and self.tensor.nbytes <= _SMALL_BUFFER_BYTES

    def has_new_version(self) -> bool:
        return torch_internals.version_of(self.tensor) != self.version

    def stand_in(self, undo: ExitStack) -> torch.Tensor:
        if self.copy is not None:
            # Autograd does not let a leaf that needs a gradient change in place.
            return self.copy.requires_grad_(self.requires_grad).clone()
        if self.has_new_version():
            raise UnfaithfulError(f"{self.name} is changed in place between its forward and its backward")
        if self.tensor.requires_grad != self.requires_grad:
            undo.callback(self.tensor.requires_grad_, not self.requires_grad)
            self.tensor.requires_grad_(self.requires_grad)
        return self.tensor


class Snapshot:
    def __init__(
        self, module: torch.nn.Module, arguments: Any, search: Search, changing: set[str], *, audits: bool
    ) -> None:
        """`changing` has the names of the tensors that forward changes in place, and an audit adds to it."""
        self._changing, self._audits = changing, audits
        self._kept: dict[int, _Kept] = {}
        others: list[Any] = []

        def keep_argument(value: Any, name: str) -> Any:
            if not isinstance(value, torch.Tensor):
                others.append(value)
                return value
            return self._keep(value, f"its input {name}".strip(), may_copy=True)

        self._arguments = nested.mapped(_without_others_caches(arguments, module), keep_argument)
        self._holders, tensors, opaque = search.run(module, others)
        for key, tensor, is_own in tensors:
            is_buffer = is_own and not isinstance(tensor, torch.nn.Parameter)
            name = f"the tensor {key!r}" if type(key) is str else "a tensor in one of its containers"
            self._keep(tensor, name, may_copy=is_buffer, is_buffer=is_buffer)
        devices = {each.tensor.device for each in self._kept.values()}
        self._autocast = Autocast({"cpu", *(device.type for device in devices)})
        self._generators = list(generators.of_torch(devices, opaque))
        self._others = list(generators.of_python(opaque))

    def _keep(self, tensor: torch.Tensor, name: str, *, may_copy: bool, is_buffer: bool = False) -> _Kept:
        if id(tensor) not in self._kept:
            kept = self._kept[id(tensor)] = _Kept(tensor, name, is_buffer=is_buffer)
            if may_copy and is_plain(tensor):
                if kept.is_small_buffer() or self._audits or name in self._changing:
                    kept.copy = tensor.detach().clone()
            elif self._audits and is_plain(tensor) and not torch.nn.parameter.is_lazy(tensor):
                kept.sample = Sample(tensor)
        return self._kept[id(tensor)]

    def has_buffer(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._kept and self._kept[id(tensor)].is_buffer

    def forward_ended(self) -> None:
        # Another thread may be drawing from a generator that forward does not use.
        self._generators += (each for each in self._others if each.has_moved())
        self._others = []
        for kept in self._kept.values():
            if kept.copy is None:
                if kept.has_new_version() or not (kept.sample is None or kept.sample.matches(kept.tensor)):
                    raise UnfaithfulError(f"its forward changes {kept.name} in place")
                kept.sample = None
            elif not kept.is_small_buffer() and kept.name not in self._changing:
                if kept.has_new_version() or not torch.equal(kept.copy, kept.tensor):
                    self._changing.add(kept.name)
                else:
                    kept.copy = None
        for kept in self._kept.values():
            if kept.copy is not None and kept.tensor.grad_fn is not None:
                # Its graph now includes this call, which holds this snapshot.
                kept.tensor = kept.copy

    def forget_state(self) -> None:
        """The state can hold the last step's graph, and through that the last step's snapshot."""
        self._holders, self._generators = [], []
        self._kept.clear()

    def _put_back(self, presents: list[dict[Any, Any]]) -> None:
        for holder, present in zip(self._holders, presents, strict=True):
            holder.replace(holder.read(), present)

    @contextmanager
    def rewound(self) -> Iterator[Any]:
        """Gives the arguments. It must be entered with gradients on."""
        with ExitStack() as undo:
            tensors = {kept: kept.stand_in(undo) for kept in self._kept.values()}
            copies = {key: tensors[kept] for key, kept in self._kept.items() if kept.copy is not None}
            presents = [holder.read() for holder in self._holders]
            undo.callback(self._put_back, presents)
            for holder, present in zip(self._holders, presents, strict=True):
                holder.replace(present, _with(copies, holder.contents))
            for generator in self._generators:
                undo.callback(generator.put, generator.get())
                generator.put(generator.state)
            undo.enter_context(self._autocast.again())
            yield nested.mapped(
                self._arguments, lambda each, _: tensors[each] if type(each) is _Kept else each
            )


def _with(copies: dict[int, torch.Tensor], contents: dict[Any, Any]) -> dict[Any, Any]:
    if not copies or copies.keys().isdisjoint(map(id, contents.values())):
        return contents
    return {key: copies.get(id(value), value) for key, value in contents.items()}


def _without_others_caches(arguments: Any, module: torch.nn.Module) -> Any:
    """transformers hands each layer all layers' keys and values, which would live until its backward.

    The other layers' entries keep only their shapes. Computing with one raises.
    """
    args, kwargs = arguments
    if not any(transformers_internals.is_cache(type(each)) for each in (*args, *kwargs.values())):
        return arguments
    own = transformers_internals.cache_indices(module)
    twins = nested.mapped(arguments, lambda each, _: each)
    for entries in transformers_internals.cache_entries([*twins[0], *twins[1].values()]) if own else ():
        for index in set(range(len(entries))) - own:
            entries[index] = nested.mapped(entries[index], _shape_only)
    return twins


def _shape_only(value: Any, _: str) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value
