"""The recording of a whole script, which the stages of a framework inside it join.

A stage pauses the script's segment, takes over its live blocks, and hands them back at its end. Other
ranks learn of the run through the environment. Every Trainer loads this module, so it imports nothing.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from lightning_memprof._core.segment import Segment

# The log folder. Only the `run` command sets it.
ROOT_VARIABLE = "LIGHTNING_MEMPROF_DIR"
RUN_ID_VARIABLE = "LIGHTNING_MEMPROF_RUN_ID"


class ScriptRun(Protocol):
    root: str

    def is_ours(self) -> bool:
        """False in a forked child."""

    def segment(self) -> Segment | None:
        """The script's own, if it is being recorded in this process now."""

    def pause(self) -> None: ...

    def resume(self, stage: Segment) -> None: ...

    def close(self, exception: BaseException | None) -> None: ...


class Destination(NamedTuple):
    root: str
    run_id: str | None


current: ScriptRun | None = None
# The recording of a loop that nothing will say the end of. No stage joins it.
open_ended: ScriptRun | None = None


def end_open_ended() -> None:
    """Another recording is about to begin, so that loop is over."""
    if open_ended is not None and open_ended.is_ours():
        open_ended.close(None)


def destination() -> Destination | None:
    """Where a stage should be recorded, if this process or an ancestor records a script."""
    root = os.environ.get(ROOT_VARIABLE) if current is None else current.root
    return Destination(root, os.environ.get(RUN_ID_VARIABLE) or None) if root else None


def destination_or(root: str, run_id: str) -> tuple[str, str]:
    """The log folder and the run's id. Those of a script's recording win over the given ones."""
    script = destination()
    return (root, run_id) if script is None else (script.root, script.run_id or run_id)
