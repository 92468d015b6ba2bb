"""Tells the host sampler what only Python knows: the loader's workers, and torch's pinned memory."""

from __future__ import annotations

import time

import torch

from lightning_memprof import _native, _private

_UPDATE_EVERY_S = 0.5


class Host:
    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        self._workers: list[int] = []
        self._next_update = 0.0

    def update_if_due(self) -> None:
        """Called at each step's end."""
        workers = _private.daemon_children()
        new_workers = bool(workers) and not self._workers
        if new_workers or time.monotonic() >= self._next_update:
            self.update()
        if new_workers:
            # An epoch can be over, and its workers gone, before the next regular sample.
            self._recorder.sample_host_soon()

    def update(self) -> None:
        self._next_update = time.monotonic() + _UPDATE_EVERY_S
        self._workers = _private.daemon_children()
        self._recorder.set_host(self._workers, _private.worker_process_name(), _pinned_bytes())


def _pinned_bytes() -> int | None:
    if not torch.cuda.is_initialized():
        return 0
    if not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return None
    stats = torch.cuda.host_memory_stats_as_nested_dict()
    # The first versions that had these statistics counted the cache under another name.
    held: int = stats.get("reserved_bytes", stats["allocated_bytes"])["current"]
    return held
