"""Warns a running job, once, of a leak that will exhaust its memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_memprof import _native
from lightning_memprof._faults import log

# The verdict comes from the files, and the job must not wait for a stalled disk.
_WAIT_S = 0.5


class Alarm:
    def __init__(self, recorder: _native.Recorder, verdict: Callable[[], str | None]) -> None:
        """`verdict` reads what has been written, and returns the warning if there is one."""
        self._recorder = recorder
        self._verdict = verdict
        self._has_warned = False
        self._thread: threading.Thread | None = None

    def check(self, wait_s: float) -> None:
        """Asks for a verdict, and waits this long for it, since a fast leak soon ends the job."""
        is_busy = self._thread is not None and self._thread.is_alive()
        if self._has_warned or is_busy or not _native.has_room_for_a_thread():
            return
        thread = threading.Thread(target=self._judge, name="memprof-alarm", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # The process may have no more threads. The summary will still have the finding.
            return
        self._thread = thread
        thread.join(max(wait_s, 0))

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join(_WAIT_S)

    def _judge(self) -> None:
        # The job hears of a fault at its own next call. A Rust panic is no Exception.
        with suppress(BaseException):
            self._recorder.flush()
            if (warning := self._verdict()) is not None:
                self._has_warned = True
                log.warning("%s", warning)
