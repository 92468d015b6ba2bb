"""Stands between a job and one segment's recording: its events, its end, and its faults.

Every hook goes through `Segment.tell`, so no fault of ours reaches the job.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import sys
from typing import Protocol

import torch

from lightning_memprof import _bases, _faults, _native, _private
from lightning_memprof._recording import Identity, Recording
from lightning_memprof._upload import Spool, Uploader

_MAX_ERROR_CHARACTERS = 1000
# How a summary ends, before the folder.
_COMMAND = "lightning-memprof merge "
_set_compiler = _private.compiler_switch()


class Listener(Protocol):
    """It has a method for each event."""

    def close(self) -> None: ...


class Segment:
    def __init__(self, identity: Identity, recording: Recording, spool: Spool | None, detailed: bool) -> None:
        self.identity = identity
        self.recording = recording
        # None once the segment has ended.
        self.listener: Listener | None = None
        self._detailed = detailed
        self._pid = os.getpid()
        self._uploader = None if spool is None else Uploader(spool)
        self._warned: set[str] = set()
        # How it would end if nothing more were heard.
        self._outcome: tuple[str, str | None] | None = None

    # Hooks can fire inside a compiled step, and torch.compile must not trace what follows them.
    @_private.never_compiled
    def tell(self, event: str, *args: object) -> None:
        if self.listener is None:
            return
        compiler = _set_compiler(None)
        try:
            getattr(self.listener, event)(*args)
            if event == "batch_end":
                self._outcome = None
                self._pass_on_warnings()
            elif event == "exception" and self._uploader is not None:
                self._uploader.catch_up()
        except BaseException as error:
            _faults.raise_if_the_jobs_own(error)
            self._stop("unfinished", f"the recording stopped: {error}", fault=error)
        finally:
            _set_compiler(compiler)

    def end(self, exception: BaseException | None, *, quietly: bool = False) -> None:
        status, error = ("finished", None) if exception is None else outcome(exception)
        self._stop(status, error, quietly=quietly)

    def _let_go(self, status: str) -> None:
        """Called as it ends, while the tap is still on."""

    def _stop(
        self, status: str, error: str | None, fault: BaseException | None = None, quietly: bool = False
    ) -> None:
        listener, self.listener = self.listener, None
        if listener is None:
            return
        try:
            self._let_go(status)
            listener.close()
            self.recording.close(status, error)
            self._pass_on_warnings()
        except BaseException as closing_fault:
            _faults.raise_if_the_jobs_own(closing_fault)
            fault = fault or closing_fault
        if os.getpid() != self._pid:
            # This is a fork of the job. The recording goes on in the parent.
            return
        if fault is not None and str(fault) not in self._warned:
            _faults.warn_stopped(fault)
        wanted = (
            fault is None and not quietly and (self.identity.global_rank == 0 or status in ("failed", "oom"))
        )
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
        self._warn_once(self.recording.take_warnings())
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
                self.identity.run_folder, self.identity.global_rank, self.recording.segment, self._detailed
            )
        except BaseException as error:
            _faults.raise_if_the_jobs_own(error)
            _faults.warn(f"its summary could not be made: {error}")
            return ""


def outcome(exception: BaseException) -> tuple[str, str]:
    text = type(exception).__name__
    with contextlib.suppress(Exception):
        text = f"{text}: {exception}".removesuffix(": ")
    text = text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    if not isinstance(exception, Exception):
        return "unfinished", text
    cpu_allocator_failed = "DefaultCPUAllocator" in text and "memory" in text
    oom = isinstance(exception, torch.cuda.OutOfMemoryError | MemoryError) or cpu_allocator_failed
    return "oom" if oom else "failed", text


def versions() -> str:
    loaded = [(name, sys.modules.get(name.partition(".")[0])) for name in _bases.NAMESPACES]
    versions = [
        ("lightning-memprof", _native.VERSION),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        *((name, getattr(package, "__version__", "?")) for name, package in loaded if package is not None),
    ]
    return ", ".join(f"{name} {version}" for name, version in versions)
