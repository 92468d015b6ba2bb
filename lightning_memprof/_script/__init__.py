"""Records code that is not inside a Trainer: `record()`, and the `run` command.

Such code is the stage `script`. A Trainer's stage interrupts it, takes over its live blocks, and hands
them back. Other ranks learn of the run through the environment. Every Trainer loads this file.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_memprof._script.sessions import Session

# The log folder. Only the `run` command sets it.
ROOT_VARIABLE = "LIGHTNING_MEMPROF_DIR"
RUN_ID_VARIABLE = "LIGHTNING_MEMPROF_RUN_ID"

_session: Session | None = None


def session() -> Session | None:
    return _session


def set_session(new: Session | None) -> None:
    global _session
    _session = new


def run() -> tuple[str, str | None] | None:
    """The log folder and the id of the run that a Trainer should join, if there is one."""
    root = os.environ.get(ROOT_VARIABLE) if _session is None else _session.root
    return (root, os.environ.get(RUN_ID_VARIABLE) or None) if root else None
