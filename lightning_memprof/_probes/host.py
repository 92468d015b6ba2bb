"""Tells the host sampler what only Python knows: the loaders' workers, and torch's pinned memory."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals

if TYPE_CHECKING:
    from lightning_memprof._probes.outside.workers import Mailbox

CGROUP_ROOT_VARIABLE = "LIGHTNING_MEMPROF_CGROUP_ROOT"
_UPDATE_EVERY_S = 0.5
# The extra samples of a stage's workers, each this many times as far into their life as the one before.
_EARLY_SAMPLES = 48
_SPACING, _SPACING_WHILE_GROWING = 4 / 3, 1.1
# A new child that has not said within so many steps that it is a worker is only asked now and then.
_STEPS_TO_REPORT = 32
# Each epoch may bring new workers. Once this many have searched themselves, the later ones do not.
_MAX_WORKER_SEARCHES = 4


class Host:
    def __init__(
        self, recorder: _native.Recorder, mailbox: Mailbox, hear_worker: Callable[..., None]
    ) -> None:
        self._recorder = recorder
        self._mailbox = mailbox
        self._hear_worker = hear_worker
        self._children: list[int] = []
        self._searchers: set[int] = set()
        self._next_update = 0.0
        self._steps_with_children = 0
        self._next_sample = 0
        self._early_samples = _EARLY_SAMPLES
        self._cgroup_root = os.environ.get(CGROUP_ROOT_VARIABLE) or None
        recorder.set_host([], [], None, self._cgroup_root)

    def update_if_due(self) -> None:
        """Called at each step's end."""
        children = python_internals.children()
        if children != self._children:
            self._steps_with_children = self._next_sample = 0
        is_awaited = self._steps_with_children < _STEPS_TO_REPORT and not self._mailbox.workers.issuperset(
            children
        )
        if children != self._children or is_awaited or time.monotonic() >= self._next_update:
            self.update()
        # Workers grow fastest in their first steps, and can be gone before the next regular sample.
        if children and self._steps_with_children >= self._next_sample and self._early_samples > 0:
            spacing = _SPACING_WHILE_GROWING if self._searchers else _SPACING
            self._next_sample = max(self._steps_with_children + 1, int(self._steps_with_children * spacing))
            self._early_samples -= 1
            self._recorder.sample_host_soon()
        self._steps_with_children += 1

    def update(self) -> None:
        self._next_update = time.monotonic() + _UPDATE_EVERY_S
        self._children, workers = python_internals.children(), self._mailbox.workers
        for pid, word, *arguments in self._mailbox.take():
            workers.add(pid)
            self._hear_worker(pid, word, *arguments)
            self._searchers.update([pid] * (word == "shares"))
        if len(self._searchers) >= _MAX_WORKER_SEARCHES:
            self._mailbox.code = None
        workers.intersection_update(self._children)
        others = [pid for pid in self._children if pid not in workers]
        self._recorder.set_host(sorted(workers), others, pinned_bytes(), self._cgroup_root)


def resident_bytes() -> int | None:
    """The process's RSS."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


def pinned_bytes() -> int | None:
    if not torch.cuda.is_initialized():
        return 0
    if not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return None
    stats = torch.cuda.host_memory_stats_as_nested_dict()
    # The first versions that had these statistics counted the cache under another name.
    held: int = stats.get("reserved_bytes", stats["allocated_bytes"])["current"]
    return held
