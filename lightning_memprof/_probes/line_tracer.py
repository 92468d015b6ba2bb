"""Tells when chosen functions enter a line, beside whatever else is tracing the program.

From Python 3.12, `sys.monitoring` keeps tools apart and costs other functions nothing. Before it,
a thread has one tracer, so ours stands in front of the one that was there and passes every event on.
This module needs only the standard library, so that it can be tested on every Python.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

# The others are meant for debuggers, coverage, cProfile and optimizers.
_UNASSIGNED_TOOLS = (4, 3)


class Listener(Protocol):
    """It must not keep a frame, which would keep the frame's tensors."""

    def start(self, frame: FrameType) -> None:
        """A call begins, or a generator goes on."""

    def line(self, frame: FrameType, number: int) -> None: ...

    def stop(self, frame: FrameType) -> None:
        """A call returns or raises, or a generator pauses."""


class Tracer(Protocol):
    def follow(self, codes: list[CodeType]) -> None:
        """Reports on these from now on, and on no others."""

    def follow_all(self, wanted: Callable[[CodeType], bool], running: list[FrameType]) -> None:
        """Reports on all code that is `wanted` until it is closed, and on the rest of the `running` calls."""

    def would_disturb(self, code: CodeType) -> bool:
        """Whether the code could behave differently while this tracer is on. `follow_all` pauses for it."""

    def join(self) -> None:
        """Makes sure that the calling thread is traced."""

    def was_displaced(self) -> bool:
        """Whether another tracer has taken our place on the calling thread."""

    def close(self) -> None: ...


def tracer(listener: Listener) -> Tracer:
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is not None:
        for tool in _UNASSIGNED_TOOLS:
            if monitoring.get_tool(tool) is None:
                return _Monitor(listener, monitoring, tool)
    return _Chain(listener)


def is_taken() -> bool:
    """Whether a new tracer would displace another of this module's on the calling thread."""
    link = _installed_link()
    return link is not None and not link.chain.closed


class _Monitor:
    def __init__(self, listener: Listener, monitoring: Any, tool: int) -> None:
        self._monitoring, self._tool = monitoring, tool
        # By identity, since code objects with equal contents are equal.
        self._codes: dict[int, CodeType] = {}
        self._wanted: Callable[[CodeType], bool] | None = None

        def start(code: CodeType, *_: object) -> None:
            if self._wanted is not None and id(code) not in self._codes and self._wanted(code):
                self._add(code)
            if id(code) in self._codes:
                listener.start(sys._getframe(1))

        def line(_: CodeType, number: int) -> None:
            listener.line(sys._getframe(1), number)

        def stop(code: CodeType, *_: object) -> None:
            if id(code) in self._codes:
                listener.stop(sys._getframe(1))

        events = monitoring.events
        self._callbacks: dict[int, Callable[..., None]] = {
            events.PY_START: start,
            events.PY_RESUME: start,
            events.PY_THROW: start,
            events.LINE: line,
            events.PY_RETURN: stop,
            events.PY_YIELD: stop,
            events.PY_UNWIND: stop,
        }
        # These two cannot be turned on for one function alone.
        everywhere = events.PY_THROW | events.PY_UNWIND
        self._local_events = sum(self._callbacks) & ~everywhere
        monitoring.use_tool_id(tool, "lightning-memprof")
        for event, callback in self._callbacks.items():
            monitoring.register_callback(tool, event, callback)
        monitoring.set_events(tool, everywhere)

    def follow(self, codes: list[CodeType]) -> None:
        before, self._codes = self._codes, {id(code): code for code in codes}
        for key in before.keys() - self._codes.keys():
            self._monitoring.set_local_events(self._tool, before[key], 0)
        for key in self._codes.keys() - before.keys():
            self._add(self._codes[key])

    def follow_all(self, wanted: Callable[[CodeType], bool], running: list[FrameType]) -> None:
        self._wanted = wanted
        self.follow([frame.f_code for frame in running])
        events, everywhere = self._monitoring.events, self._monitoring.get_events(self._tool)
        self._monitoring.set_events(self._tool, everywhere | events.PY_START | events.PY_RESUME)

    def _add(self, code: CodeType) -> None:
        self._codes[id(code)] = code
        self._monitoring.set_local_events(self._tool, code, self._local_events)

    def would_disturb(self, code: CodeType) -> bool:
        return False

    def join(self) -> None:
        """Every thread is traced already."""

    def was_displaced(self) -> bool:
        return False

    def close(self) -> None:
        self._wanted = None
        self.follow([])
        self._monitoring.set_events(self._tool, 0)
        for event in self._callbacks:
            self._monitoring.register_callback(self._tool, event, None)
        self._monitoring.free_tool_id(self._tool)


class _Chain:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.codes: dict[int, CodeType] = {}
        self.wanted: Callable[[CodeType], bool] | None = None
        self.closed = False
        self._thread = threading.local()

    def follow(self, codes: list[CodeType]) -> None:
        self.codes = {id(code): code for code in codes}

    def follow_all(self, wanted: Callable[[CodeType], bool], running: list[FrameType]) -> None:
        self.wanted = wanted
        for frame in running:
            frame.f_trace = _FrameTracer(self, frame, frame.f_trace)

    def would_disturb(self, code: CodeType) -> bool:
        """Under `sys.settrace`, a call of a method that is written in C has one more reference to its object.
        `ndarray.resize` counts those, and refuses."""
        return "resize" in code.co_names

    def join(self) -> None:
        self._thread.joined = True
        present, link = sys.gettrace(), _installed_link()
        if link is None or link.chain is not self:
            sys.settrace(_Link(self, present if link is None else link.behind).trace)

    def was_displaced(self) -> bool:
        return hasattr(self._thread, "joined") and _installed_link() is None

    def close(self) -> None:
        """Another thread's link takes itself out at that thread's next call."""
        follows_all = self.wanted is not None
        self.closed, self.codes, self.wanted = True, {}, None
        if (link := _installed_link()) is not None and link.chain is self:
            sys.settrace(link.behind)
        frame = sys._getframe().f_back if follows_all else None
        while frame is not None:
            if type(ours := frame.f_trace) is _FrameTracer and ours.chain is self:
                frame.f_trace, frame.f_trace_lines = ours.behind, ours.passes_lines
            frame = frame.f_back


def _installed_link() -> _Link | None:
    owner = getattr(sys.gettrace(), "__self__", None)
    return owner if type(owner) is _Link else None


class _Link:
    """A thread's tracer. It never changes, so whoever saves and restores it gets back what was there."""

    def __init__(self, chain: _Chain, behind: Any) -> None:
        self.chain, self.behind = chain, behind

    def trace(self, frame: FrameType, event: str, argument: object) -> Any:
        chain = self.chain
        if chain.closed and _installed_link() is self:
            sys.settrace(self.behind)
        if chain.wanted and self.behind is None and chain.would_disturb(frame.f_code):
            sys.settrace(None)
            frame.f_trace = _Resumer(self)
            return None
        if id(frame.f_code) not in chain.codes and not (chain.wanted and chain.wanted(frame.f_code)):
            return None if self.behind is None else _pass_on(self.behind, frame, event, argument)
        # A generator comes back with the tracer that it paused with.
        if type(ours := frame.f_trace) is _FrameTracer:
            frame.f_trace, frame.f_trace_lines = ours.behind, ours.passes_lines
        theirs = None if self.behind is None else _pass_on(self.behind, frame, event, argument)
        chain.listener.start(frame)
        return _FrameTracer(chain, frame, frame.f_trace if theirs is None else theirs)


class _Resumer:
    """Puts a thread's tracer back when the frame that has it ends."""

    def __init__(self, link: _Link) -> None:
        self.link, self.thread = link, threading.get_ident()

    def __call__(self, *_: object) -> None:
        """A tracer that the frame's own code sets would call it."""

    def __del__(self) -> None:
        if not self.link.chain.closed and self.thread == threading.get_ident() and sys.gettrace() is None:
            sys.settrace(self.link.trace)


class _FrameTracer:
    def __init__(self, chain: _Chain, frame: FrameType, behind: Any) -> None:
        self.chain, self.behind = chain, behind
        self.passes_lines, frame.f_trace_lines = frame.f_trace_lines, True

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self.chain.listener.line(frame, frame.f_lineno)
        elif event == "return":
            self.chain.listener.stop(frame)
        if self.behind is not None and (event != "line" or self.passes_lines):
            # A debugger leaves a frame by changing its `f_trace`.
            frame.f_trace = self.behind
            successor = _pass_on(self.behind, frame, event, argument)
            self.behind = frame.f_trace if successor is None else successor
        return self


def _pass_on(other: Any, frame: FrameType, event: str, argument: object) -> Any:
    """Another tracer may set the thread's tracer: coverage's does at every call, and pdb on `continue`."""
    link = _installed_link()
    result = other(frame, event, argument)
    if link is not None and _installed_link() is None and not link.chain.closed:
        present = sys.gettrace()
        sys.settrace((link if present is link.behind else _Link(link.chain, present)).trace)
    return result


# All of this module that can run inside the traced program's calls.
CALLED_BY_PYTHON = (_Monitor, _Link, _Resumer, _FrameTracer, _installed_link, _pass_on, _Chain.would_disturb)
