"""Tells the user of a fault of ours, without raising it into the job."""

from __future__ import annotations

import logging
import traceback
from types import FrameType

# Not `warnings`, which a job can turn into exceptions.
log = logging.getLogger("lightning_memprof")


def raise_if_the_jobs_own(error: Exception) -> None:
    """Python runs a signal handler inside whatever is running, and passes it that frame."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for local in frame.f_locals.values():
            values = local if type(local) is tuple else (local,)
            if any(type(value) is FrameType and value is frame.f_back for value in values):
                raise error


def warn_stopped(error: Exception) -> None:
    raise_if_the_jobs_own(error)
    log.warning("lightning-memprof stopped recording, and the job goes on: %s", str(error) or repr(error))
