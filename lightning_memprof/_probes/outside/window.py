"""Traces the job's own lines for one stretch between two batches, and tells some watches of each."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

from lightning_memprof import _faults, _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import line_tracer
from lightning_memprof._probes.outside.job import JobCode
from lightning_memprof._probes.outside.watches import Stack, Watch

# The watches stop after this much of the thread's processor time, as in a long loop of the job's own.
_MAX_WATCH_S = 0.3
_MAX_FRAMES = 32
_set_compiler = torch_internals.compiler_switch()


class Window:
    """It is a `line_tracer.Listener`. Only one is open at a time."""

    open: Window | None = None

    def __init__(self, watches: Sequence[Watch], code: JobCode, follows_libraries: bool) -> None:
        """Unless it `follows_libraries`, installed code that is not the job's own is not traced."""
        self._watches = watches
        self._rules = _native.FrameRules(code.paths, code.markers)
        self._code = code
        self._follows_libraries = follows_libraries
        self._verdicts: dict[tuple[str, str], bool] = {}
        self._thread = threading.get_ident()
        self.started = time.thread_time()
        self._spent = 0.0
        self.is_whole = True
        callers = list(self._callers(sys._getframe(1)))
        running = [frame for frame in callers if self._follows(frame.f_code)]
        # The line that each traced call is in, by its frame's id.
        self._lines = {id(frame): frame.f_lineno for frame in running}
        for frame in running:
            _native.forget_locals_were_read(frame)
        self._tracer = line_tracer.tracer(self)
        Window.open = self
        if not any(self._tracer.would_disturb(frame.f_code) for frame in callers):
            self._tracer.follow_all(self._follows, running)
            self._tracer.join()
        else:
            self._watches, self.is_whole = (), False

    @classmethod
    def can_open(cls) -> bool:
        return cls.open is None and not line_tracer.is_taken()

    def close(self) -> None:
        if Window.open is not self:
            return
        Window.open = None
        self.is_whole &= not self._tracer.was_displaced()
        self._tracer.close()
        self._tell(sys._getframe(1), None)
        self._watches = ()

    def start(self, frame: FrameType) -> None:
        self._tell(frame.f_back, None)

    def line(self, frame: FrameType, number: int) -> None:
        if (before := self._lines.get(id(frame))) is not None:
            self._tell(frame, before)
        self._lines[id(frame)] = number

    def stop(self, frame: FrameType) -> None:
        self._tell(frame, self._lines.pop(id(frame), None))

    def _follows(self, code: CodeType) -> bool:
        if (verdict := self._verdicts.get(key := (code.co_filename, code.co_name))) is None:
            compiler = _set_compiler(None)
            try:
                verdict = self._verdicts[key] = self._is_followed(*_names(code))
            finally:
                _set_compiler(compiler)
        return verdict and self.is_whole

    def _is_followed(self, file: str, function: str) -> bool:
        is_own = not file.startswith(self._code.own.foreign) or file.startswith(self._code.installed)
        return (is_own or self._follows_libraries) and self._rules.is_line(file, function)

    def _tell(self, frame: FrameType | None, line: int | None) -> None:
        """What has run since the last call ran under `frame`, in its `line` if that is given."""
        if not self._watches or threading.get_ident() != self._thread:
            return
        compiler, started = _set_compiler(None), time.thread_time()
        try:
            for watch in self._watches:
                code = None if frame is None or line is None else frame.f_code
                watch.line_ended(code, line or 0, lambda: self._stack(frame, line))
            self._spent += time.thread_time() - started
            if self._spent > _MAX_WATCH_S:
                self._watches, self.is_whole = (), False
        except Exception as error:
            # It would be raised in the job's own line.
            self._watches, self.is_whole = (), False
            _faults.raise_if_the_jobs_own(error)
        finally:
            _set_compiler(compiler)

    def _stack(self, innermost: FrameType | None, line: int | None) -> Stack:
        frames: list[tuple[str, int, str]] = []
        for frame in self._callers(innermost):
            file, function = _names(frame.f_code)
            # Where a library's function was when the memory grew is not known, unless it is traced.
            if (self._rules.is_line if frames else self._is_followed)(file, function):
                number = line if frame is innermost and line is not None else frame.f_lineno
                frames.append((file, number or 0, function))
        return tuple(frames[:_MAX_FRAMES][::-1])

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and not self._rules.is_start(*_names(frame.f_code)):
            yield frame
            frame = frame.f_back


def _names(code: CodeType) -> tuple[str, str]:
    return code.co_filename.encode(errors="replace").decode(), code.co_name.encode(errors="replace").decode()


def _close_in_fork() -> None:
    if (window := Window.open) is not None:
        window._watches = ()
        window.close()


torch_internals.skip_all_in_compiler(Window, *line_tracer.CALLED_BY_PYTHON)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_fork)
