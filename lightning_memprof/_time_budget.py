"""Rations the profiler's costly work, so that it takes a small share of a job's time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TimeBudget:
    """It starts with some seconds saved, and earns a share of the time that passes, up to as many again.

    Work is charged in the thread's processor time, so that a busy machine does not use the budget up.
    """

    def __init__(self, share: float, saved_s: float) -> None:
        self._share = share
        self._most_s = self._saved_s = saved_s
        self._earned_until = time.monotonic()

    def is_left(self) -> bool:
        now = time.monotonic()
        self._saved_s = min(self._saved_s + (now - self._earned_until) * self._share, self._most_s)
        self._earned_until = now
        return self._saved_s > 0

    def spend(self, seconds: float) -> None:
        self.is_left()
        self._saved_s -= seconds

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - started)
