"""`lightning_memprof.record()`."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, cast, get_args

from lightning_memprof import _faults
from lightning_memprof._core import script_run
from lightning_memprof._drivers.handover import report_at
from lightning_memprof._options import ScriptOptions, takes
from lightning_memprof._vocabulary import Phase

if TYPE_CHECKING:
    from lightning_memprof._drivers.script.driver import ScriptDriver
    from lightning_memprof._drivers.script.session import Session
    from lightning_memprof._reports.load import Report


def _driver() -> ScriptDriver | None:
    if script_run.current is None:
        return None
    from lightning_memprof._drivers.script import session

    return None if (running := session.current()) is None else running.driver()


class Recording:
    """What `record()` gives. Inside a Trainer's stage, `step` and `phase` do nothing."""

    _session: Session | None = None

    def report(self) -> Report:
        """This recording's report, as `load()` gives it. Inside the `with`, it covers the work so far."""
        return report_at(None if self._session is None else self._session.location)

    def step(self) -> None:
        """Ends a step. From the first call on, the optimizer's step no longer does."""
        if (driver := _driver()) is not None:
            driver.step_by_hand()

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Opens a phase. Used in a `with` statement, it also returns to the phase before."""
        if name not in get_args(Phase):
            raise ValueError(f"{name!r} is not a phase. The phases are {', '.join(get_args(Phase))}.")
        block, ticket = ExitStack(), object()
        if (driver := _driver()) is not None:
            driver.phase_start(cast(Phase, name), ticket)
            # After an exception the phase stays open, so that the report names the one that failed.
            block.push(lambda failure, *_: driver.phase_end(ticket) if failure is None else None)
        return block


@takes(ScriptOptions)
def record(options: ScriptOptions) -> AbstractContextManager[Recording]:
    """Records the code in a `with` statement to `<dirpath>/memprof/<run id>/`, with or without Lightning.

    Inside another `record()`, or under the `run` command, it is part of that recording. The other
    arguments are those of `MemProfCallback`.
    """
    return _record(options)


@contextmanager
def _record(options: ScriptOptions) -> Iterator[Recording]:
    # Under the `run` command, this import is what starts the recording.
    import torch  # noqa: F401

    recording = Recording()
    if script_run.current is not None and script_run.current.is_ours():
        recording._session = cast("Session", script_run.current)
    if recording._session is not None or (session := _begin(options)) is None:
        yield recording
        return
    recording._session = session
    # A daemon thread never leaves its `with` statement.
    at_exit = functools.partial(session.close, SystemExit("Python ended while record() was open"))
    atexit.register(at_exit)
    try:
        with session.closing():
            yield recording
    finally:
        atexit.unregister(at_exit)


def _begin(options: ScriptOptions) -> Session | None:
    try:
        from lightning_memprof._drivers.script.session import Session

        return Session(options.folder or ".", options)
    except BaseException as error:
        _faults.warn_stopped(error)
        return None
