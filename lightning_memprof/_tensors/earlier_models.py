"""Remembers the models of this process's earlier stages, which a sweep can leave alive.

Each Trainer is a run of its own, and cannot see the CPU's tensors from before it. So the models are
remembered here, weakly, and each stage's first walk weighs those that are still there.
"""

from __future__ import annotations

import traceback
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# One predecessor is usual, as when the best checkpoint is loaded for a test. Two are growth.
_MIN_MODELS = 2

# Files, lines and functions, outermost first.
_Stack = tuple[tuple[str, int, str], ...]


class Survivors(NamedTuple):
    """`EarlierModelsRow` in rust/format/src/tables/evidence.rs says what each means."""

    device: str
    garbage: bool
    models: int
    size: int
    class_name: str
    seen_at_model: int
    stack: _Stack


@dataclass
class EarlierModel:
    module: weakref.ref[torch.nn.Module]
    optimizers: list[weakref.ref[Any]] = field(default_factory=list)
    # What recorded each of its stages. That refers to the model, and waits for the collector beside it.
    recordings: list[weakref.ref[object]] = field(default_factory=list)


class History:
    def __init__(self) -> None:
        self._count = 0
        self.models: list[EarlierModel] = []
        # The most that each line's stages have seen. The collector may happen to run just before a sweep's
        # last trial, and that is the one whose report is read.
        self._largest: dict[_Stack, dict[tuple[str, bool], Survivors]] = defaultdict(dict)

    def remember(self, module: torch.nn.Module, optimizers: Sequence[Any], recording: object) -> None:
        self.models = [each for each in self.models if each.module() is not None]
        known = next((each for each in self.models if each.module() is module), None)
        if known is None:
            self._count += 1
            self.models.append(known := EarlierModel(weakref.ref(module)))
        others = (each for each in known.recordings if each() not in (None, recording))
        known.recordings = [*others, weakref.ref(recording)]
        # A later stage of the same model may have none, while the earlier ones live on.
        with suppress(TypeError):
            known.optimizers = [weakref.ref(each) for each in optimizers] or known.optimizers

    def add(self, weighed: Sequence[tuple[str, bool, int, str]], foreign: tuple[str, ...]) -> list[Survivors]:
        """Takes each model's device, whether it is garbage, its bytes and its class. Returns the most that
        the running line has seen. Code in the `foreign` folders is not the job's."""
        if not weighed and not self._largest:
            return []
        frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
        lines = ((code.co_filename, line, code.co_name) for code, line in reversed(frames))
        stack = tuple(line for line in lines if not line[0].startswith(foreign) and line[0].isprintable())
        groups = defaultdict(list)
        for device, garbage, size, name in weighed:
            groups[device, garbage].append((size, name))
        for key, sizes in groups.items():
            total, (_, name) = sum(size for size, _ in sizes), max(sizes)
            found = Survivors(*key, len(sizes), total, name, self._count, stack)
            if found.models >= _MIN_MODELS and found.size >= self._largest[stack].get(key, found).size:
                self._largest[stack][key] = found
        return list(self._largest.get(stack, {}).values())


history = History()
