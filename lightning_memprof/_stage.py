"""One call of fit, validate, test or predict on one rank: its start, its end, and its faults.

Everything that Lightning calls goes through `Stage.tell`, so no fault of ours reaches the job.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import platform
import shlex
import socket
import sys
from multiprocessing.util import Finalize
from typing import Any

import torch

from lightning_memprof import _bases, _faults, _native, _private, _run
from lightning_memprof._callback import MemProfCallback
from lightning_memprof._options import Options
from lightning_memprof._profiler import MemLabProfiler
from lightning_memprof._recording import Identity, Recording
from lightning_memprof._relay import Relay
from lightning_memprof._timeline import Timeline
from lightning_memprof._upload import Uploader

_MAX_ERROR_CHARACTERS = 1000
# How a summary ends, before the folder.
_COMMAND = "lightning-memprof merge "


class Stage:
    def __init__(self, trainer: Any, model: Any, name: str, options: Options) -> None:
        self._detailed = isinstance(trainer.profiler, MemLabProfiler)
        if self._detailed:
            options = trainer.profiler._combined_with(options)
        run_id, run_folder, spool = _run.locate(trainer, options.dirpath)
        self._identity = Identity(
            run_folder=run_folder,
            run_id=run_id,
            global_rank=trainer.global_rank,
            local_rank=trainer.local_rank,
            world_size=trainer.world_size,
            stage="tune" if _private.only_tunes(trainer) else getattr(name, "value", name),
            host=socket.gethostname(),
            training_device=str(trainer.strategy.root_device),
            strategy=type(trainer.strategy).__name__,
            versions=_versions(),
        )
        self._trainer = trainer
        self._pid = os.getpid()
        self._recording = Recording(self._identity, model, lambda: trainer.optimizers, options)
        self._timeline: Timeline | None = Timeline(
            self._recording, self._identity.stage, model, trainer, self.tell
        )
        self._uploader = None if spool is None else Uploader(spool)
        self._warned: set[str] = set()
        self._outcome: tuple[str, str | None] | None = None
        # In a spawned or forked worker, any action may be the only witness of an exception.
        self.watches_every_action = multiprocessing.parent_process() is not None
        self._profiler = trainer.profiler
        self._relay = trainer.profiler = Relay(self._profiler, self)
        # A spawned or forked worker that fails gets no `on_exception`, and a forked one no `atexit`.
        self._at_exit = Finalize(None, self.abandon, exitpriority=10)

    # Hooks can fire inside a compiled step, and torch.compile must not trace what follows them.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tell(self, event: str, *args: Any) -> None:
        if self._timeline is None:
            return
        try:
            getattr(self._timeline, event)(*args)
            if event == "batch_end":
                self._outcome = None
                self._pass_on_warnings()
            elif event == "exception" and self._uploader is not None:
                self._uploader.catch_up()
        except BaseException as error:
            _faults.raise_if_the_jobs_own(error)
            self._stop("unfinished", f"the recording stopped: {error}", fault=error)

    def saw(self, exception: BaseException, action: str | None) -> None:
        """An exception is leaving an action. It may yet be caught, or the process may be killed next."""
        self.tell("action_failed", action)
        if self._outcome is None:
            # Only text is kept: the exception's traceback would keep tensors alive.
            self._outcome = _outcome(exception)
            self.tell("exception")
        # A Tuner that fails may never put the callbacks back, and then no hook ends the stage.
        if action == "fit_start" and not any(
            isinstance(each, MemProfCallback) for each in self._trainer.callbacks
        ):
            self.end(exception)

    def end(self, exception: BaseException | None) -> None:
        self._stop(*(("finished", None) if exception is None else _outcome(exception)))

    def abandon(self) -> None:
        """The stage is over, and Lightning never said so."""
        self._stop(*(self._outcome or ("failed", None)))

    def _stop(self, status: str, error: str | None, fault: BaseException | None = None) -> None:
        timeline, self._timeline = self._timeline, None
        if timeline is None:
            return
        self._at_exit.cancel()
        if self._trainer.profiler is self._relay:
            self._trainer.profiler = self._profiler
        try:
            timeline.close()
            self._recording.close(status, error)
            self._pass_on_warnings()
        except BaseException as closing_fault:
            _faults.raise_if_the_jobs_own(closing_fault)
            fault = fault or closing_fault
        if os.getpid() != self._pid:
            # This is a fork of the job. The recording goes on in the parent.
            return
        if fault is not None and str(fault) not in self._warned:
            _faults.warn_stopped(fault)
        wanted = fault is None and (self._identity.global_rank == 0 or status in ("failed", "oom"))
        summary = self._summary() if wanted else ""
        if self._uploader is not None:
            uploaded = self._uploader.close()
            self._warn_once(self._uploader.take_warnings())
            if uploaded and summary:
                summary = f"{summary.rpartition(_COMMAND)[0]}{_COMMAND}{shlex.quote(self._uploader.url)}\n"
        # To stderr, since a script's stdout may be its result. Either may be closed.
        try:
            print(summary, end="", file=sys.stderr, flush=True)
        except Exception as closed:
            _faults.raise_if_the_jobs_own(closed)

    def _pass_on_warnings(self) -> None:
        self._warn_once(self._recording.take_warnings())
        if self._uploader is not None:
            self._warn_once(self._uploader.take_warnings())

    def _warn_once(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                _faults.warn(message)

    def _summary(self) -> str:
        try:
            return _native.summary(
                self._identity.run_folder, self._identity.global_rank, self._recording.segment, self._detailed
            )
        except BaseException as error:
            _faults.raise_if_the_jobs_own(error)
            _faults.warn(f"its summary could not be made: {error}")
            return ""


def _outcome(exception: BaseException) -> tuple[str, str]:
    text = type(exception).__name__
    with contextlib.suppress(Exception):
        text = f"{text}: {exception}".removesuffix(": ")
    text = text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    if not isinstance(exception, Exception):
        return "unfinished", text
    cpu_allocator_failed = "DefaultCPUAllocator" in text and "memory" in text
    oom = isinstance(exception, torch.cuda.OutOfMemoryError | MemoryError) or cpu_allocator_failed
    return "oom" if oom else "failed", text


def _versions() -> str:
    loaded = [(name, sys.modules.get(name.partition(".")[0])) for name in _bases.NAMESPACES]
    versions = [
        ("lightning-memprof", _native.VERSION),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        *((name, getattr(package, "__version__", "?")) for name, package in loaded if package is not None),
    ]
    return ", ".join(f"{name} {version}" for name, version in versions)
