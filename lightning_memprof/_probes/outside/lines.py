"""Finds the line of each holder that grows, by tracing as few stretches between batches as it can."""

from __future__ import annotations

import sys
import time
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from lightning_memprof import _native
from lightning_memprof._probes.outside import watches
from lightning_memprof._probes.outside.census import Part
from lightning_memprof._probes.outside.job import Job
from lightning_memprof._probes.outside.meters import Meter
from lightning_memprof._probes.outside.pace import Rhythm
from lightning_memprof._probes.outside.watches import Stack, Watch
from lightning_memprof._probes.outside.window import Window
from lightning_memprof._time_budget import TimeBudget

# Python 3.10 gives each traced frame a copy of its variables, which keeps their values alive.
_CAN_TRACE = sys.version_info >= (3, 11)
# Tracing can double the time of a step that is all Python. Its share of time, and its savings.
_TRACE_BUDGET = (0.004, 0.15)
# So many stretches are traced whatever the time: the first few, and those in which growth is expected.
_FIRST_WINDOWS, _FORESEEN_WINDOWS = 3, 16
# After so many stretches with no answer, a line is given up on.
_MAX_WINDOWS = 400
_GLANCE_BUDGET = (0.003, 0.05)
# A memory figure also moves for other reasons, so it has to blame the same line in this many stretches,
# unless the gain in one is unmistakable.
_AGREEING_WINDOWS = 3
_UNMISTAKABLE_BYTES = 16 << 20


@dataclass
class Suspect:
    """Growth whose line is wanted. With no `part`, it is the process's own."""

    part: Part | None
    gains_items: bool = False
    bytes_per_batch: int = 0
    votes: Counter[tuple[Stack, ...]] = field(default_factory=Counter)
    # The stretches in which it grew under none of the lines that were followed.
    misses: int = 0


class LineSearch:
    def __init__(self, meter: Meter, job: Job) -> None:
        self._meter = meter
        self._job = job
        self.rhythm = Rhythm()
        # By path, which is empty for growth that has no holder.
        self._wanted: dict[str, Suspect] = {}
        self._found: set[str] = set()
        self._window: Window | None = None
        self._watches: dict[str, Watch] = {}
        self._level = 0
        self._windows = 0
        self._foreseen = 0
        # Set once growth has happened under none of the job's own lines.
        self._follows_libraries = False
        self._tracing = TimeBudget(*_TRACE_BUDGET)
        self._glancing = TimeBudget(*_GLANCE_BUDGET)
        self.is_idle = True

    def listen(self) -> None:
        """A line may soon be wanted, so it is time to learn when the memory grows."""
        self.is_idle = not _CAN_TRACE

    def want(self, wanted: dict[str, Suspect]) -> None:
        missing = (path for path in wanted if path not in self._found)
        self._wanted = {path: self._wanted.get(path, wanted[path]) for path in missing}
        self.is_idle = not self._wanted or self._windows >= _MAX_WINDOWS or not _CAN_TRACE

    def omissions(self) -> list[str]:
        reason = (
            f"it did not show in {self._windows} traced batches" if _CAN_TRACE else "that needs Python 3.11"
        )
        return [f"The line at which {path} grows was not found: {reason}" for path in self._wanted if path]

    def end_stretch(self) -> dict[str, list[Stack]]:
        """Returns the lines that have just been found, by path."""
        if (window := self._window) is None:
            return {}
        window.close()
        self._tracing.spend(time.thread_time() - window.started)
        self._window, watched, self._watches = None, self._watches, {}
        found = {}
        for path, watch in watched.items():
            culprits = watch.culprits() if path or window.is_whole else []
            if culprits and not culprits[0]:
                self._follows_libraries |= bool(path) or self._is_elsewhere(self._wanted[path])
            elif culprits and (path or self._is_certain(self._wanted[path], culprits)):
                found[path] = [stack for stack in culprits if stack]
        self._found.update(found)
        self.want(self._wanted)
        return found

    def begin_stretch(self) -> None:
        if self.is_idle:
            return
        if self._glancing.is_left():
            with self._glancing.spending():
                self.rhythm.see(self._meter.glance())
        if not self._wanted or not Window.can_open():
            return
        if self._windows >= _FIRST_WINDOWS and not self._tracing.is_left():
            if self._foreseen >= _FORESEEN_WINDOWS or not self.rhythm.expects_growth():
                return
            self._foreseen += 1
        self._windows += 1
        with self._tracing.spending():
            self._level = self._meter.glance()
            self._watches = {path: self._watch(path, suspect) for path, suspect in self._wanted.items()}
        self._window = Window(list(self._watches.values()), self._job.code, self._follows_libraries)

    def _watch(self, path: str, suspect: Suspect) -> Watch:
        if suspect.part is None:
            return watches.Memory(self._meter.gauge(), suspect.bytes_per_batch // 2)
        steps, code = suspect.part.steps, self._job.code.own
        # A list of loaders, for one, cannot be referred to weakly.
        with suppress(TypeError):
            if suspect.gains_items:
                given = (weakref.ref(root.value) for root in self._job.roots() if root.name == steps[0])
                root = next(given, lambda: None)
                return watches.Lengths(lambda: _native.length_at(root(), steps, code))
        return watches.Assignments(path)

    def _is_certain(self, suspect: Suspect, culprits: list[Stack]) -> bool:
        suspect.votes[tuple(culprits)] += 1
        votes = suspect.votes[tuple(culprits)]
        return votes * 2 > suspect.votes.total() and self._is_no_chance(votes)

    def _is_elsewhere(self, suspect: Suspect) -> bool:
        suspect.misses += 1
        return suspect.misses > suspect.votes.total() and self._is_no_chance(suspect.misses)

    def _is_no_chance(self, windows: int) -> bool:
        return windows >= _AGREEING_WINDOWS or self._meter.glance() - self._level >= _UNMISTAKABLE_BYTES
