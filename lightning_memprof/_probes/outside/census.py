"""Has `rust/objects` weigh the job's objects, and arranges the heavy parts as a tree.

The result refers to none of the objects. A part is found again by the steps that lead to it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors.holders import WALK_S, OwnCode, Root


class Weight(NamedTuple):
    """`Weight` in rust/objects/src/weight.rs says what each means."""

    host: float = 0
    tensors: float = 0
    device: float = 0
    natives: float = 0
    nodes: float = 0
    unshared: float = 0


class Options(NamedTuple):
    """`CensusOptions` in rust/objects/src/census.rs says what each means."""

    whole_process: bool
    notable: Weight = Weight(128 << 10, math.inf, 128 << 10, natives=2, nodes=16, unshared=math.inf)
    exclusive: bool = False
    digests: bool = False
    seconds: float = WALK_S


@dataclass
class Part:
    """`Part` in rust/objects/src/census.rs says what each means."""

    steps: tuple[str, ...]
    path: str
    in_library: bool
    weight: Weight
    digest: int
    length: int | None
    max_length: int | None
    buffer_bytes: int
    is_model: bool
    key: int
    in_dataset: bool
    children: dict[str, Part] = field(default_factory=dict)


class Census:
    def __init__(
        self, roots: Sequence[Root], code: OwnCode, options: Options, recorder: _native.Recorder | None
    ) -> None:
        """The `recorder` knows which tensors are in blocks that torch's allocator has reported."""
        with torch_internals.without_torch_function():
            found = _native.take_census([root[:2] for root in roots], code, options, recorder)
        garbage, self.has_much_garbage = found["garbage"]
        self.garbage = Weight(*garbage)
        self.had_time, self.is_complete = found["had_time"], found["is_complete"]
        self.is_of_whole_process = options.whole_process
        loaders = {root.name for root in roots if root.root_kind == "loader"}
        self.parts: dict[tuple[str, ...], Part] = {}
        for row in found["parts"]:
            steps = tuple(row["steps"])
            row.update(steps=steps, weight=Weight(*row["weight"]), in_dataset=steps[0] in loaders)
            self.parts[steps] = part = Part(**row)
            if (parent := self.parts.get(steps[:-1])) is not None:
                parent.children[steps[-1]] = part

    def roots(self) -> Iterator[Part]:
        return (part for steps, part in self.parts.items() if len(steps) == 1)
