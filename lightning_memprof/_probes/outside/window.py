"""Traces the job's own lines for one stretch between two batches, and tells some watches of each."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_memprof import _faults
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import line_tracer
from lightning_memprof._probes.outside.watches import Stack, Watch
from lightning_memprof._tensors.holders import links

# The watches stop after this much of the thread's processor time, as in a long loop of the job's own.
_MAX_WATCH_S = 0.3
_MAX_FRAMES = 32
_set_compiler = torch_internals.compiler_switch()


class CodeRules(NamedTuple):
    # Prefixes of file names, each with whether its frames can be lines. The longest decides.
    paths: Sequence[tuple[str, bool]]
    # The prefixes of the job's own code that is installed.
    own: tuple[str, ...]
    # Files and functions at which a framework starts some work, so that no line outside answers for it.
    starts: Sequence[tuple[str, str | None]]

    def is_line(self, file: str) -> bool:
        matches = [(len(prefix), is_line) for prefix, is_line in self.paths if file.startswith(prefix)]
        return max(matches, default=(0, True))[1] and not file.startswith(("<string>", "<eval_with_key>"))

    def is_own(self, file: str) -> bool:
        is_installed = any(file.startswith(prefix) for prefix, _ in self.paths)
        return self.is_line(file) and (not is_installed or file.startswith(self.own))

    def is_start(self, code: CodeType) -> bool:
        return any(
            name in (None, code.co_name) and code.co_filename.startswith(path) for path, name in self.starts
        )


class Window:
    """It is a `line_tracer.Listener`. Only one is open at a time."""

    open: Window | None = None

    def __init__(
        self, watches: Sequence[Watch], rules: CodeRules, is_followed: Callable[[str], bool]
    ) -> None:
        self._watches = watches
        self._rules = rules
        self._is_followed = is_followed
        self._files: dict[str, bool] = {}
        self._thread = threading.get_ident()
        self.started = time.thread_time()
        self._spent = 0.0
        self.is_whole = True
        running = [frame for frame in self._callers(sys._getframe(1)) if self._follows(frame.f_code)]
        # The line that each traced call is in, by its frame's id.
        self._lines = {id(frame): frame.f_lineno for frame in running}
        self._tracer = line_tracer.tracer(self)
        Window.open = self
        self._tracer.follow_all(self._follows, running)
        self._tracer.join()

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
        # Python 3.10 gives a traced frame a copy of its variables, which would keep their tensors alive.
        for frame in self._callers(sys._getframe(1)) if sys.version_info < (3, 11) else ():
            if id(frame) in self._lines:
                links.variables(frame)

    def start(self, frame: FrameType) -> None:
        self._tell(frame.f_back, None)

    def line(self, frame: FrameType, number: int) -> None:
        if (before := self._lines.get(id(frame))) is not None:
            self._tell(frame, before)
        self._lines[id(frame)] = number

    def stop(self, frame: FrameType) -> None:
        self._tell(frame, self._lines.pop(id(frame), None))

    def _follows(self, code: CodeType) -> bool:
        if (verdict := self._files.get(code.co_filename)) is None:
            compiler = _set_compiler(None)
            try:
                verdict = self._files[code.co_filename] = self._is_followed(code.co_filename)
            finally:
                _set_compiler(compiler)
        return verdict and self.is_whole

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
            file = frame.f_code.co_filename
            # Where a library's function was when the memory grew is not known, unless it is traced.
            if self._rules.is_line(file) if frames else self._is_followed(file):
                number = line if frame is innermost and line is not None else frame.f_lineno
                frames.append((file.encode(errors="replace").decode(), number or 0, frame.f_code.co_name))
        return tuple(frames[:_MAX_FRAMES][::-1])

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and not self._rules.is_start(frame.f_code):
            yield frame
            frame = frame.f_back


def _close_in_fork() -> None:
    if (window := Window.open) is not None:
        window._watches = ()
        window.close()


torch_internals.skip_all_in_compiler(Window, *line_tracer.CALLED_BY_PYTHON)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_fork)
