"""`lightning_memprof.record()`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from lightning_memprof import _script
from lightning_memprof._options import Options

_PHASES = (
    "setup",
    "data",
    "transfer",
    "forward",
    "backward",
    "optimizer",
    "validation",
    "test",
    "predict",
    "checkpoint",
    "between",
)


class Recording:
    """What `record()` gives. Inside a Trainer's stage, its calls do nothing."""

    def step(self) -> None:
        """Ends a step. From the first call on, the optimizer's step no longer does."""
        if (session := _script.session()) is not None:
            session.tell("step_by_hand")

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Opens a phase. Used in a `with` statement, it also returns to the phase before."""
        if name not in _PHASES:
            raise ValueError(f"{name!r} is not a phase. The phases are {', '.join(_PHASES)}.")
        block, ticket = ExitStack(), object()
        if (session := _script.session()) is not None:
            session.tell("phase_start", name, ticket)
            # After an exception the phase stays open, so that the report names the one that failed.
            block.push(lambda failure, *_: session.tell("phase_end", ticket) if failure is None else None)
        return block


def record(dirpath: str | os.PathLike[str] = ".") -> AbstractContextManager[Recording]:
    """Records the code in a `with` statement to `<dirpath>/memprof/<run id>/`, with or without Lightning.

    Inside another `record()`, or under the `run` command, it is part of that recording.
    """
    return _record(Options.checked(dirpath, False, True, False).dirpath or ".")


@contextmanager
def _record(root: str) -> Iterator[Recording]:
    # Under the `run` command, this import is what starts the recording.
    import torch  # noqa: F401

    from lightning_memprof._script.sessions import Session

    if (outer := _script.session()) is not None and outer.is_ours():
        yield Recording()
        return
    session = Session(root)
    try:
        yield Recording()
    except BaseException as exception:
        session.close(exception)
        raise
    session.close(None)
