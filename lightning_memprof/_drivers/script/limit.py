"""Holds the tensors that a stretch of code makes against a limit."""

from __future__ import annotations

from contextlib import AbstractContextManager

from lightning_memprof._core import script_run
from lightning_memprof._drivers.script.record import Recording, record


def recorded(folder: str) -> AbstractContextManager[Recording]:
    if script_run.current is not None:
        raise RuntimeError("a limit on a test's memory needs a recording of its own, and another is running")
    return record(folder)


def failure(recording: Recording, limit: int) -> str | None:
    """What to tell the test. What was not measured does not pass."""
    try:
        return recording.report()._over_its_limit(limit)
    except (RuntimeError, OSError, ValueError) as error:
        return f"The test's memory was not measured: {error}"
