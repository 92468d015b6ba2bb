"""Decides when to walk Python's objects for the holders of growing memory.

The recorder follows growth at next to no cost, and says when a walk would tell something new. A walk
pauses training, so it also has to fit in a budget of time.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import capacity
from lightning_memprof._probes.alarm import Alarm
from lightning_memprof._tensors import holders
from lightning_memprof._tensors.owners import Model

# By then lazy state exists, and what set-up left behind has had its chance to go.
_FIRST_WALK_BATCH = 3
# After this many walks, they take at most one part in `_WALK_BUDGET` of the time.
_FREE_WALKS = 6
_WALK_BUDGET = 200
# Growth that has passed this size gets a walk whatever the budget, and again whenever it has grown by
# half: a fast leak leaves no time to wait.
_ALWAYS_WORTH_A_WALK = 32 << 20
_WORTH_AN_ALARM = 1 << 20
# A loader's workers have filled their queues by this batch.
_PREFETCHED_BY_BATCH = 8
# A walk and the wait for the alarm's verdict together hold the job up for no longer than this.
_MAX_PAUSE_S = 0.45


class LeakSearch:
    def __init__(
        self,
        recorder: _native.Recorder,
        model: Model,
        roots: Callable[[], Sequence[holders.Root]],
        foreign: tuple[str, ...],
        alarm: Alarm,
        is_brief: Callable[[], bool],
    ) -> None:
        """The variables of code in the `foreign` folders are not the job's.

        While the stage `is_brief`, earlier ones like it have had the walks that no growth has asked for.
        """
        self._is_brief = is_brief
        self._recorder = recorder
        self._growth = _native.Growth(recorder)
        self._model = model
        self._holders = holders.Search(self._growth, model, roots, foreign)
        self._alarm = alarm
        self._batches = 0
        self._walks = 0
        self._next_walk = 0.0
        self._urgent_bytes = _ALWAYS_WORTH_A_WALK
        self._awaits_first_walk = True
        self._walk_is_due = False
        self._failures = 0
        self._obstacles: set[str] = set()
        # The live storages that came from a loader's workers, at the last count.
        self._received = 0
        self._received_grew = False
        gc.callbacks.append(_native.note_collection)

    def close(self, optimizers: Sequence[Any]) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(_native.note_collection)
        self._holders.remember_model(optimizers)
        self._alarm.wait()

    def end_batch(self, batch: object, batch_bytes: int) -> None:
        self._batches += 1
        self._walk_is_due |= self._growth.look(batch_bytes)
        if self._awaits_first_walk and self._batches >= _FIRST_WALK_BATCH and not self._is_brief():
            self._awaits_first_walk, self._walk_is_due = False, True
        if self._batches.bit_count() == 1:
            self._count_received()
        if self._holders.wants_registries:
            # That is a pause of its own, so the walk waits for the next batch.
            self._walk_is_due |= self._find_registries()
            return
        if not self._walk_is_due:
            return
        grown = self._growth.suspect_bytes()
        if self._walks < _FREE_WALKS or grown >= self._urgent_bytes or time.monotonic() >= self._next_walk:
            self._urgent_bytes = max(self._urgent_bytes, grown * 3 // 2)
            resume_at = time.monotonic() + _MAX_PAUSE_S
            self._walk(batch)
            if grown >= _WORTH_AN_ALARM:
                self._alarm.check(resume_at - time.monotonic())

    def end_epoch(self, *, validation: bool) -> None:
        self._growth.end_epoch(validation)

    def end_turn(self) -> None:
        """Looks at what a plain loop has kept since its optimizer's step, which is no batch of its own."""
        self._growth.end_turn()
        self._walk_is_due |= self._growth.look(None)

    def expect_no_more(self) -> None:
        """What is released from now on had no bound but the loop's end."""
        self._growth.end_loop()

    def end_loop(self) -> None:
        self.expect_no_more()
        wanted = self._growth.look(None) or self._growth.suspect_bytes() > 0
        never_walked = self._batches > 0 and self._walks == 0 and not self._is_brief()
        if wanted or self._walk_is_due or self._received_grew or never_walked:
            self._walk()
            if self._holders.wants_registries and self._find_registries():
                self._walk()
        else:
            capacity.record(self._recorder, self._model)

    def after_exception(self) -> bool:
        """Walks if memory has run out since the last walk, or a walk is overdue. Returns whether it did."""
        failures = self._growth.failures()
        self._walk_is_due |= self._growth.wants_walk()
        wanted = failures > self._failures or self._walk_is_due or self._received_grew
        self._failures, self._received_grew = failures, False
        if wanted:
            self._walk()
        return wanted

    def _walk(self, batch: object = None) -> None:
        started = time.monotonic()
        try:
            capacity.record(self._recorder, self._model)
            obstacle = self._holders.record(batch)
        except MemoryError:
            obstacle = "the process had no memory left for the search"
        if obstacle is not None and obstacle not in self._obstacles:
            self._obstacles.add(obstacle)
            self._recorder.note("holders", f"A holder may be missing: {obstacle}")
        now = time.monotonic()
        self._walks += 1
        self._walk_is_due, self._next_walk = False, now + (now - started) * _WALK_BUDGET

    def _find_registries(self) -> bool:
        with suppress(MemoryError):
            return self._holders.find_registries(_native.Outside(self._recorder).block_bytes)
        return False

    def _count_received(self) -> None:
        """The tap does not see what comes from a worker, so that is counted whenever the batches double."""
        before, self._received = self._received, torch_internals.storages_from_other_processes()
        grew = self._batches >= _PREFETCHED_BY_BATCH and self._received >= max(before * 3 // 2, before + 3)
        # One more walk after the growth shows that it has stopped.
        self._walk_is_due |= grew or self._received_grew
        self._received_grew = grew
