"""Bounds a search by its thread's processor time, so that a busy machine does not change what it finds."""

from __future__ import annotations

import time

# Enough to see what lies nearest, however long the stages before have taken.
_LEAST_SHARE_S = 0.015


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    def has_passed(self) -> bool:
        return time.thread_time() >= self._end

    def share(self, part: float) -> Deadline:
        """A deadline for one stage, at this part of the time that is left."""
        return Deadline(max((self._end - time.thread_time()) * part, _LEAST_SHARE_S))
