"""Tags blocks with the tensors that own them: parameters, buffers, gradients, state and the batch.

A freed block keeps its tag, so what comes and goes is tagged in every step. The rest is only
walked when a peak is about to be listed, or when one of its blocks was freed.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Protocol

import torch

from lightning_memprof import _native
from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import quick_tags, storages
from lightning_memprof._vocabulary import Category

# While every step sets a new peak, as in a leak, walking the model takes at most 1/this of the time.
_WALK_BUDGET = 200
# Lazy parameters and optimizer state appear in the first steps.
_ALWAYS_WALK_STEPS = 4

# A tensor, its name, and its module's path.
Named = tuple[torch.Tensor, str, str | None]


class Model(Protocol):
    """A LightningModule, or all the models of a script."""

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]: ...
    def modules(self) -> Iterator[torch.nn.Module]: ...


class Tagger:
    def __init__(
        self,
        recorder: _native.Recorder,
        model: Model,
        optimizers: Callable[[], Sequence[Any]],
        adopt_cpu: bool,
    ) -> None:
        self._recorder = recorder
        self._model = model
        self._optimizers = optimizers
        self._adopt_cpu = adopt_cpu
        self._modules: list[tuple[int, str]] | None = None
        self._slots: list[quick_tags.Slot] = []
        self._gradient_owners: dict[str, _native.Owner] = {}
        self._quick_gradients = quick_tags.Gradients(recorder, optimizers)
        self._quick_batches = quick_tags.Inputs(recorder)
        self._untracked: dict[Category, int] = {}
        self.batch_bytes = 0
        self._steps = 0
        self._state_count = 0
        self._next_walk = 0.0
        self.refresh()
        with torch_internals.without_torch_function():
            self._tag("before_recording", self._attributes())

    def tag_batch(self, batch: Any) -> None:
        with torch_internals.without_torch_function():
            if not self._untracked.get("inputs") and (size := self._quick_batches.tag(batch)) is not None:
                self.batch_bytes = size
                return
            found = [
                (tensor, name, None) for name, tensor in storages.tensors_in(batch, "batch", objects=True)
            ]
            self._tag("inputs", found)
            self.batch_bytes = sum(tensor.numel() * tensor.element_size() for tensor, *_ in found)

    def tag_gradients(self) -> None:
        with torch_internals.without_torch_function():
            if not self._quick_gradients.tag():
                self._tag_gradients_afresh()

    def _tag_gradients_afresh(self, *, new_slots: bool = False) -> None:
        found = ((quick_tags.gradient_of(slot.parameter()), slot) for slot in self._slots)
        gradients = ((each, slot.gradient_name, slot.path) for each, slot in found if each is not None)
        known = len(self._gradient_owners)
        self._tag("gradients", gradients, self._gradient_owners)
        # Sharded gradients come here in every step, so the quick way is only set up again for new names.
        if new_slots or len(self._gradient_owners) > known:
            self._quick_gradients.learn(self._slots, self._gradient_owners)

    def refresh_if_needed(self) -> None:
        """Called just before a step ends."""
        self._steps += 1
        due = self._steps <= _ALWAYS_WALK_STEPS
        if not due and self._recorder.has_new_peak():
            due = time.monotonic() >= self._next_walk or self._count_state() != self._state_count
        if self._recorder.take_lost_owner() or due:
            self.refresh()

    def name_modules(self) -> list[tuple[str, torch.nn.Module]]:
        modules = list(self._model.named_modules())
        addresses = [(id(module), path) for path, module in modules]
        if addresses != self._modules:
            self._modules = addresses
            self._recorder.name_modules(id(torch_internals.module_call_code()), addresses)
        return modules

    def refresh(self) -> None:
        started = time.monotonic()
        modules = self.name_modules()
        parameters = _members(modules, torch_internals.own_parameters)
        self._slots = [
            quick_tags.Slot(weakref.ref(module), key, f"{name}.grad", path)
            for module, key, (_, name, path) in parameters.values()
        ]
        self._gradient_owners.clear()
        self._state_count = self._count_state()
        with torch_internals.without_torch_function():
            self._tag("parameters", (named for *_, named in parameters.values()))
            self._tag(
                "buffers", (named for *_, named in _members(modules, torch_internals.own_buffers).values())
            )
            self._tag_gradients_afresh(new_slots=True)
            self._tag("optimizer_state", self._state({key: named for key, (*_, named) in parameters.items()}))
        now = time.monotonic()
        self._next_walk = now + (now - started) * _WALK_BUDGET

    def _stateful(self) -> Iterator[tuple[str, dict[Any, Any]]]:
        for optimizer in self._optimizers():
            # Wrappers such as ZeroRedundancyOptimizer keep the state in an optimizer inside them.
            for candidate in (optimizer, *vars(optimizer).copy().values()):
                if isinstance(candidate, torch.optim.Optimizer):
                    yield type(candidate).__name__, vars(candidate).get("state", {})

    def _count_state(self) -> int:
        return sum(len(state) for _, state in self._stateful())

    def _state(self, parameters: dict[int, Named]) -> Iterator[Named]:
        for optimizer, states in self._stateful():
            for parameter, state in containers.items(states):
                _, name, path = parameters.get(id(parameter), (None, "<parameter>", None))
                for key, value in containers.items(state) if isinstance(state, dict) else [("state", state)]:
                    for found, tensor in storages.tensors_in(
                        value, f"{optimizer}.{name}.{key}", objects=False
                    ):
                        yield tensor, found, path

    def _attributes(self) -> Iterator[Named]:
        for path, module in self._model.named_modules():
            for key, value in torch_internals.own_attributes(module).items():
                for name, tensor in storages.tensors_in(value, _join(path, key), objects=False):
                    yield tensor, name, path

    def _tag(
        self, category: Category, tensors: Iterable[Named], cache: dict[str, _native.Owner] | None = None
    ) -> None:
        sharers: dict[int, list[Named]] = defaultdict(list)
        for tensor, name, path in tensors:
            for part in storages.dense_parts(tensor):
                if address := storages.address(part):
                    sharers[address].append((part, name, path))
        addresses = list(sharers)
        untagged, unknown = self._recorder.untagged(category, addresses)
        wanted = [addresses[index] for index in untagged]
        if self._adopt_cpu:
            wanted += self._adopt(
                category, {addresses[index]: sharers[addresses[index]][0][0] for index in unknown}
            )
        owners = []
        for address in wanted:
            named = sharers[address]
            if cache is None or len(named) > 1:
                owner = _owner(category, named)
            else:
                owner = cache.get(named[0][1]) or cache.setdefault(named[0][1], _owner(category, named))
            owners.append((address, owner))
        if owners:
            self._recorder.tag(owners)

    def _adopt(self, category: Category, unknown: dict[int, torch.Tensor]) -> list[int]:
        """Takes in the CPU storages that the tap can follow from here on, and counts the others."""
        adopted, untracked = [], 0
        for address, tensor in unknown.items():
            if tensor.is_cpu:
                size = tensor.untyped_storage().nbytes()
                if storages.reports_its_free(tensor):
                    adopted.append((address, size))
                else:
                    untracked += size
        if adopted:
            self._recorder.adopt("cpu", adopted)
        if untracked != self._untracked.get(category, 0):
            self._untracked[category] = untracked
            self._recorder.set_untracked("cpu", sum(self._untracked.values()))
        return [address for address, _ in adopted]


def _members(
    modules: list[tuple[str, torch.nn.Module]], own: Callable[[torch.nn.Module], dict[str, Any]]
) -> dict[int, tuple[torch.nn.Module, str, tuple[torch.Tensor, str, str]]]:
    """Parameters or buffers by identity. A tied one belongs to the first module that has it."""
    members: dict[int, tuple[torch.nn.Module, str, tuple[torch.Tensor, str, str]]] = {}
    for path, module in modules:
        for key, tensor in containers.items(own(module)):
            if tensor is not None:
                members.setdefault(id(tensor), (module, key, (tensor, _join(path, key), path)))
    return members


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _owner(category: Category, sharers: list[Named]) -> _native.Owner:
    tensor, name, path = sharers[0]
    name = name.encode(errors="replace").decode()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if len(sharers) == 1:
        return _native.Owner(category, name, path, None if tensor.is_nested else tuple(tensor.shape), dtype)
    # A flat buffer, such as an RNN's weights or a DDP bucket, belongs to what its tensors have in common.
    if path is not None:
        levels = zip(*((other or "").split(".") for *_, other in sharers), strict=False)
        path = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return _native.Owner(category, f"{name} and {len(sharers) - 1} more", path, None, dtype)
