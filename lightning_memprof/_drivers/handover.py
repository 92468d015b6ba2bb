"""Lets what began a recording hand over its report."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_memprof._reports.load import Report


# A folder or URL under which a run is, and the run's id.
Location = tuple[str, str]


def found_at(location: Location) -> Callable[[], Location]:
    return lambda: location


def report_at(location: Location | None) -> Report:
    """A stage that is still running is reported as far as it has come."""
    from lightning_memprof._reports.load import load

    if location is None:
        raise RuntimeError("nothing has been recorded yet")
    # If that module is not loaded, nothing is running, and torch need not be imported.
    if (recorder := sys.modules.get("lightning_memprof._core.recorder")) is not None:
        recorder.flush_running()
    return load(*location)
