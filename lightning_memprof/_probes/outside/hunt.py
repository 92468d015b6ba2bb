"""Finds the line of each holder that grows, by tracing as few stretches between batches as it can."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lightning_memprof._probes.outside import watches
from lightning_memprof._probes.outside.meters import Meter
from lightning_memprof._probes.outside.pace import Allowance, Rhythm
from lightning_memprof._probes.outside.watches import Stack, Watch
from lightning_memprof._probes.outside.window import CodeRules, Window
from lightning_memprof._tensors.holders import Root, census

# Tracing can double the time of a step that is all Python. It gets this much processor time at once, and this
# share of the time later.
_TRACE_S, _TRACE_SHARE = 0.15, 0.004
# So many stretches are traced whatever the time: the first few, and those in which growth is expected.
_FIRST_WINDOWS, _FORESEEN_WINDOWS = 3, 16
# After so many stretches with no answer, a line is given up on.
_MAX_WINDOWS = 400
_GLANCE_S, _GLANCE_SHARE = 0.05, 0.003
# A memory figure also moves for other reasons, so it has to blame the same line in this many stretches,
# unless the gain in one is unmistakable.
_AGREEING_WINDOWS = 3
_UNMISTAKABLE_BYTES = 16 << 20


@dataclass
class Quarry:
    """Growth whose line is wanted. With no `part`, it is the process's own."""

    part: census.Part | None
    gains_items: bool = False
    bytes_per_batch: int = 0
    votes: Counter[tuple[Stack, ...]] = field(default_factory=Counter)
    # The stretches in which it grew under none of the lines that were followed.
    misses: int = 0


class Hunt:
    def __init__(self, meter: Meter, roots: Callable[[], Sequence[Root]], rules: CodeRules) -> None:
        self._meter = meter
        self._roots = roots
        self._rules = rules
        self.rhythm = Rhythm()
        # By path, which is empty for growth that has no holder.
        self._wanted: dict[str, Quarry] = {}
        self._found: set[str] = set()
        self._window: Window | None = None
        self._watches: dict[str, Watch] = {}
        self._level = 0
        self._windows = 0
        self._foreseen = 0
        # Set once growth has happened under none of the job's own lines.
        self._follows_libraries = False
        self._tracing = Allowance(_TRACE_S, _TRACE_SHARE)
        self._glancing = Allowance(_GLANCE_S, _GLANCE_SHARE)
        self.is_idle = True

    def listen(self) -> None:
        """A line may soon be wanted, so it is time to learn when the memory grows."""
        self.is_idle = False

    def want(self, wanted: dict[str, Quarry]) -> None:
        missing = (path for path in wanted if path not in self._found)
        self._wanted = {path: self._wanted.get(path, wanted[path]) for path in missing}
        self.is_idle = not self._wanted or self._windows >= _MAX_WINDOWS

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
            started = time.thread_time()
            self.rhythm.see(self._meter.glance())
            self._glancing.spend(time.thread_time() - started)
        if not self._wanted or not Window.can_open():
            return
        if self._windows >= _FIRST_WINDOWS and not self._tracing.is_left():
            if self._foreseen >= _FORESEEN_WINDOWS or not self.rhythm.expects_growth():
                return
            self._foreseen += 1
        self._windows += 1
        started = time.thread_time()
        self._level = self._meter.glance()
        self._watches = {path: self._watch(path, quarry) for path, quarry in self._wanted.items()}
        self._tracing.spend(time.thread_time() - started)
        is_followed = self._rules.is_line if self._follows_libraries else self._rules.is_own
        self._window = Window(list(self._watches.values()), self._rules, is_followed)

    def _watch(self, path: str, quarry: Quarry) -> Watch:
        if quarry.part is None:
            return watches.Memory(self._meter.gauge(), quarry.bytes_per_batch // 2)
        if quarry.gains_items:
            return watches.Lengths(
                census.objects_at(quarry.part, () if quarry.part.in_library else self._roots())
            )
        return watches.Assignments(path)

    def _is_certain(self, quarry: Quarry, culprits: list[Stack]) -> bool:
        quarry.votes[tuple(culprits)] += 1
        votes = quarry.votes[tuple(culprits)]
        return votes * 2 > quarry.votes.total() and self._is_no_chance(votes)

    def _is_elsewhere(self, quarry: Quarry) -> bool:
        quarry.misses += 1
        return quarry.misses > quarry.votes.total() and self._is_no_chance(quarry.misses)

    def _is_no_chance(self, windows: int) -> bool:
        return windows >= _AGREEING_WINDOWS or self._meter.glance() - self._level >= _UNMISTAKABLE_BYTES
