"""Tells the recorder which segments torch's CUDA allocator has when a step opens, for the step's trace.

Only a snapshot of the allocator lists them, and that takes time in proportion to the live blocks. So one
is taken only when a segment has come or gone, which is never in a steady state, and within a budget.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch

from lightning_memprof import _native
from lightning_memprof._time_budget import TimeBudget

# Snapshots get this share of the process's time, and this much at once: the reserve changes in most of a
# job's first steps.
_budget = TimeBudget(0.005, 0.1)
# A stage that does not train, or is one of many, has no snapshot until this many of its steps have ended,
# counting setup as one. Such a stage is often a single batch, and is repeated thousands of times.
_UNLISTED_STEPS = 2


class Segments:
    def __init__(self, recorder: _native.Recorder, from_the_start: bool) -> None:
        self._recorder = recorder
        self._steps_to_skip = 0 if from_the_start else _UNLISTED_STEPS
        self._listed: dict[int, tuple[int, int]] = {}

    def update(self, turnover: Mapping[int, tuple[int, int]]) -> None:
        """Called between two steps, with the bytes that each GPU has ever reserved and ever given back."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return
        if turnover == self._listed:
            return
        if not _budget.is_left():
            for index in self._listed:
                self._recorder.set_segments(f"cuda:{index}", None)
            self._listed = {}
            return
        with _budget.spending():
            self._list(turnover)

    def _list(self, turnover: Mapping[int, tuple[int, int]]) -> None:
        found = defaultdict(list)
        for segment in torch.cuda.memory_snapshot():
            found[segment["device"]].append(
                (
                    (segment["address"], segment["total_size"], segment["stream"]),
                    segment["segment_type"] == "small",
                    segment.get("is_expandable", False),
                    segment.get("segment_pool_id", (0, 0)),
                )
            )
        for index in turnover:
            self._recorder.set_segments(f"cuda:{index}", found[index])
        self._listed = dict(turnover)
