"""Measures the free memory in the private pools of CUDA graphs and `MemPool`s, after torch has run short.

torch counts it as reserved and not allocated, as it does fragments, and only a snapshot of the allocator
tells the two apart. That takes time in proportion to the live blocks, so a job that never runs short
takes none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import torch

from lightning_memprof import _native
from lightning_memprof._probes.gpus import Shortages
from lightning_memprof._time_budget import TimeBudget

# A job can retry in every step. Snapshots for that get this share of its time, and this much at once.
_BUDGET = (0.005, 0.01)
_ORDINARY_POOL = (0, 0)


class PrivatePools:
    def __init__(self, recorder: _native.Recorder) -> None:
        self._rows = _native.PostMortem(recorder)
        self._seen = Shortages()
        self._free: Mapping[int, int] = {}
        self._budget = TimeBudget(*_BUDGET)

    def update(self, shortages: Shortages) -> None:
        if shortages == self._seen:
            return
        if shortages.failures == self._seen.failures and not self._budget.is_left():
            return
        self._seen = shortages
        # The host's memory may have run out too.
        with suppress(MemoryError), self._budget.spending():
            free = _free_bytes()
            for index in {*free, *self._free}:
                if free[index] != self._free.get(index, 0):
                    self._rows.set_private_pools(f"cuda:{index}", free[index])
            self._free = free


def _free_bytes() -> Counter[int]:
    free: Counter[int] = Counter()
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment.get("segment_pool_id", _ORDINARY_POOL)) != _ORDINARY_POOL:
            free[segment["device"]] += segment["total_size"] - segment["allocated_size"]
    return free
