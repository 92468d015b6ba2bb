"""Tells the host sampler what only Python knows: the loader's workers, and torch's pinned memory."""

from __future__ import annotations

import time

import torch

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals

_UPDATE_EVERY_S = 0.5
_EARLY_SAMPLES = 48


class Host:
    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        self._workers: list[int] = []
        self._next_update = 0.0
        self._steps_with_workers = 0
        self._next_sample = 0
        self._early_samples = _EARLY_SAMPLES

    def update_if_due(self) -> None:
        """Called at each step's end."""
        workers = python_internals.daemon_children()
        if workers != self._workers:
            self._steps_with_workers = self._next_sample = 0
        if workers != self._workers or time.monotonic() >= self._next_update:
            self.update()
        # Workers grow fastest in their first steps, and can be gone before the next regular sample.
        if workers and self._steps_with_workers >= self._next_sample and self._early_samples > 0:
            self._next_sample = max(self._steps_with_workers + 1, self._steps_with_workers * 4 // 3)
            self._early_samples -= 1
            self._recorder.sample_host_soon()
        self._steps_with_workers += 1

    def update(self) -> None:
        self._next_update = time.monotonic() + _UPDATE_EVERY_S
        self._workers = python_internals.daemon_children()
        self._recorder.set_host(self._workers, torch_internals.worker_process_name(), _pinned_bytes())


def _pinned_bytes() -> int | None:
    if not torch.cuda.is_initialized():
        return 0
    if not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return None
    stats = torch.cuda.host_memory_stats_as_nested_dict()
    # The first versions that had these statistics counted the cache under another name.
    held: int = stats.get("reserved_bytes", stats["allocated_bytes"])["current"]
    return held
