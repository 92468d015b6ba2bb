"""Weighs the models of this process's earlier stages that are still alive, as those of a sweep can be.

Each Trainer is a run of its own, and cannot see the CPU's tensors from before it. So the models are
remembered here, weakly. One that a variable of the job leads to is left out, since the walk reports it with
that variable.
"""

from __future__ import annotations

import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_memprof import _native
from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import heap, storages
from lightning_memprof._tensors.holders.deadline import Deadline
from lightning_memprof._tensors.holders.walk import Walk
from lightning_memprof._tensors.module_tree import ModuleTree

# One predecessor is usual, as when the best checkpoint is loaded for a test. Two are growth.
_MIN_MODELS = 2
# A Trainer is a few hundred objects, and each of its model's modules a dozen.
_MAX_OBJECTS = 60_000
# Of each of the collector's generations.
_NEWEST_OBJECTS = 20_000
_WEIGHING_S = 0.1

# Files, lines and functions, outermost first.
_Stack = tuple[tuple[str, int, str], ...]


class Pile(NamedTuple):
    device: str
    garbage: bool
    models: int
    size: int
    class_name: str
    seen_at_model: int
    stack: _Stack


@dataclass
class _Model:
    module: weakref.ref[torch.nn.Module]
    optimizers: list[weakref.ref[Any]] = field(default_factory=list)
    # What recorded each of its stages. That refers to the model, and waits for the collector beside it.
    recordings: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


class History:
    """The models that a process has run."""

    def __init__(self) -> None:
        self._count = 0
        self._models: list[_Model] = []
        # The largest piles that each line's stages have seen. The collector may happen to run just before a
        # sweep's last trial, and that is the one whose report is read.
        self._largest: dict[_Stack, dict[tuple[str, bool], Pile]] = defaultdict(dict)

    def remember(self, module: torch.nn.Module, optimizers: Sequence[Any], recording: object) -> None:
        self._models = [each for each in self._models if each.module() is not None]
        known = next((each for each in self._models if each.module() is module), None)
        if known is None:
            self._count += 1
            self._models.append(known := _Model(weakref.ref(module)))
        known.recordings.add(recording)
        # A later stage of the same model may have none, while the earlier ones live on.
        with suppress(TypeError):
            known.optimizers = [weakref.ref(each) for each in optimizers] or known.optimizers

    def piles(self, walk: Walk, foreign: tuple[str, ...]) -> list[Pile]:
        """`walk` has been everywhere that it goes. Code in the `foreign` folders is not the job's."""
        lost = [
            each for each in self._models if each.module() is not None and not walk.has_reached(each.module())
        ]
        if len(lost) < _MIN_MODELS and not self._largest:
            return []
        frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
        lines = ((code.co_filename, line, code.co_name) for code, line in reversed(frames))
        stack = tuple(line for line in lines if not line[0].startswith(foreign) and line[0].isprintable())
        # A walk that was cut short may have seen only the start of a list of them.
        may_be_listed = walk.ran_out_of_time and len(lost) < len(self._models) - 1
        for (device, garbage), sizes in _weigh(lost, walk, only_garbage=may_be_listed).items():
            total, (_, name) = sum(size for size, _ in sizes), max(sizes)
            pile = Pile(device, garbage, len(sizes), total, name, self._count, stack)
            if (
                pile.models >= _MIN_MODELS
                and pile.size >= self._largest[stack].get((device, garbage), pile).size
            ):
                self._largest[stack][device, garbage] = pile
        return list(self._largest.get(stack, {}).values())


history = History()


def _weigh(
    lost: Sequence[_Model], walk: Walk, *, only_garbage: bool
) -> dict[tuple[str, bool], list[tuple[int, str]]]:
    """The size and the class of each model, by the device and by whether the model is garbage."""
    found = defaultdict(list)
    # What an earlier model shares with the running one, or with another, is not its doing.
    counted = set(walk.storages)
    garbage, is_sure = _garbage(lost) if len(lost) >= _MIN_MODELS else (set(), False)
    deadline = Deadline(_WEIGHING_S)
    for model in reversed(lost):
        is_garbage = id(model.module()) in garbage
        if (is_garbage or (is_sure and not only_garbage)) and not deadline.has_passed():
            name = type.__getattribute__(type(model.module()), "__name__")
            for device, size in _sizes(model, counted).items():
                found[device, is_garbage].append((size, name))
    return found


def _garbage(lost: Sequence[_Model]) -> tuple[set[int], bool]:
    """The ids of objects that nothing can reach, and whether all that the models lead to was looked at."""
    starts: list[Any] = [
        each for model in lost for each in (model.module, *map(weakref.ref, model.recordings))
    ]
    found, is_whole = _native.garbage_behind(starts, _MAX_OBJECTS, (), 0)
    if not {id(model.module()) for model in lost}.issubset(found):
        # What refers to them may be other garbage of their trials, such as a caught exception.
        generations = heap.GENERATIONS if heap.is_small() else heap.young_generations()
        found, is_whole = _native.garbage_behind(starts, _MAX_OBJECTS, generations, _NEWEST_OBJECTS)
    return set(found), is_whole


def _sizes(model: _Model, counted: set[int]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensor in _state(model):
        with suppress(RuntimeError):
            for part in storages.dense_parts(tensor):
                if (
                    (part.is_cpu or part.is_cuda)
                    and (address := storages.address(part))
                    and address not in counted
                ):
                    counted.add(address)
                    sizes[str(part.device)] += part.untyped_storage().nbytes()
    return sizes


def _state(model: _Model) -> Iterator[torch.Tensor]:
    root = model.module()
    for module in () if root is None else ModuleTree(root).modules():
        for table in (torch_internals.own_parameters(module), torch_internals.own_buffers(module)):
            for tensor in (each for _, each in containers.items(table) if each is not None):
                yield tensor
                # FSDP leaves plain views in that table, which raise when they are asked whether they are
                # leaves.
                has_one = isinstance(tensor, torch.nn.Parameter) and tensor.is_leaf
                if has_one and (gradient := torch_internals.gradient_of(tensor)) is not None:
                    yield gradient
    for optimizer in model.optimizers:
        for _, state in containers.items(storages.attributes(optimizer()).get("state", {})):
            yield from (tensor for _, tensor in storages.tensors_in(state, "", objects=False))
