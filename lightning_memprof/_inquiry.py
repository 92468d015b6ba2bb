"""Decides when to gather the costlier evidence for the diagnoses, and warns of a leak in time."""

from __future__ import annotations

import gc
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from lightning_memprof import _holders, _native, _private, _room
from lightning_memprof._faults import log
from lightning_memprof._holders import Root
from lightning_memprof._owners import Model

# By then lazy state exists, and what set-up left behind has had its chance to go.
_FIRST_WALK_BATCH = 3
# Past the first few, walks take at most one part in this many of the time. Growth that has passed this
# size, and then each further half, gets one regardless: a fast leak leaves no time to wait.
_FREE_WALKS = 6
_WALK_BUDGET = 200
_ALWAYS_WORTH_A_WALK = 32 << 20
_WORTH_AN_ALARM = 1 << 20
_ALARM_WAIT_S = 0.5


class Settings(NamedTuple):
    """None where it is unknown or has no bound."""

    batch_size: int | None = None
    epoch_steps: int | None = None
    validation_steps: int | None = None
    total_steps: int | None = None
    mixed_precision: bool = False


class Inquiry:
    def __init__(self, recorder: _native.Recorder, model: Model, alarm: Callable[[], str | None]) -> None:
        self._recorder = recorder
        self.evidence = _native.Evidence(recorder)
        self._model = model
        self._alarm: Callable[[], str | None] | None = alarm
        self._alarm_thread: threading.Thread | None = None
        self.roots: Callable[[], Sequence[Root]] = list
        self._batches = 0
        self._walks = 0
        self._next_walk = 0.0
        self._urgent_bytes = _ALWAYS_WORTH_A_WALK
        self._walk_is_due = False
        self._failures = 0
        self._received = 0
        self._received_grew = False
        gc.callbacks.append(_native.note_collection)

    def close(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(_native.note_collection)
        if self._alarm_thread is not None:
            self._alarm_thread.join(_ALARM_WAIT_S)

    def describe(self, settings: Settings) -> None:
        benchmark = bool(torch.backends.cudnn.benchmark)
        self.evidence.set_settings(settings, benchmark, _has_expandable_segments(), _workspace_sizes())

    def batch_end(self, batch: object, batch_bytes: int) -> None:
        self._batches += 1
        self._walk_is_due |= self.evidence.look(batch_bytes) or self._batches == _FIRST_WALK_BATCH
        if self._batches & (self._batches - 1) == 0:
            self._count_received()
        if not self._walk_is_due:
            return
        grown = self.evidence.suspect_bytes()
        if self._walks < _FREE_WALKS or grown >= self._urgent_bytes or time.monotonic() >= self._next_walk:
            self._urgent_bytes = max(self._urgent_bytes, grown * 3 // 2)
            self.walk(batch)
            if grown >= _WORTH_AN_ALARM:
                self._raise_alarm()

    def loop_end(self) -> None:
        wanted = self.evidence.look(None) or self.evidence.suspect_bytes() > 0
        if wanted or self._walk_is_due or self._received_grew or (self._batches > 0 and self._walks == 0):
            self.walk()
        else:
            _room.record(self.evidence)

    def exception(self) -> bool:
        """Walks if memory has run out since the last walk, or may have. Returns whether it did."""
        failures = self.evidence.failures()
        wanted = failures > self._failures or self._walk_is_due or self._received_grew
        self._failures, self._received_grew = failures, False
        if wanted:
            self.walk()
        return wanted

    def walk(self, batch: object = None) -> None:
        started = time.monotonic()
        _room.record(self.evidence)
        _holders.record(self.evidence, self._model, self.roots(), batch)
        now = time.monotonic()
        self._walks += 1
        self._walk_is_due, self._next_walk = False, now + (now - started) * _WALK_BUDGET

    def _count_received(self) -> None:
        """Called at each doubling of the batches. The tap does not see what comes from a worker."""
        before, self._received = self._received, _private.storages_from_other_processes()
        grew = self._batches >= 8 and self._received >= max(before * 3 // 2, before + 3)
        # One more walk after the growth shows that it has stopped.
        self._walk_is_due |= grew or self._received_grew
        self._received_grew = grew

    def _raise_alarm(self) -> None:
        idle = self._alarm_thread is None or not self._alarm_thread.is_alive()
        if self._alarm is not None and idle:
            # It goes by the files, and the job must not wait for a stalled disk.
            self._alarm_thread = threading.Thread(target=self._judge, name="memprof-alarm", daemon=True)
            self._alarm_thread.start()
            self._alarm_thread.join(_ALARM_WAIT_S)

    def _judge(self) -> None:
        # The job hears of a fault at its own next call. A Rust panic is no Exception.
        with suppress(BaseException):
            self._recorder.flush()
            if self._alarm is not None and (warning := self._alarm()) is not None:
                self._alarm = None
                log.warning("%s", warning)


def _workspace_sizes() -> list[int]:
    """The versions of torch that cannot say keep each workspace for good."""
    getters = (
        getattr(torch.backends.cuda, f"{name}_workspace_size", None) for name in ("cublas", "cublaslt")
    )
    return [getter() for getter in getters if getter is not None and torch.cuda.is_initialized()]


def _has_expandable_segments() -> bool:
    variables = (os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return "expandable_segments:True" in ",".join([*variables, _private.allocator_settings()]).replace(
        " ", ""
    )
