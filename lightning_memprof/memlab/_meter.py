"""Turns the lines that profiled functions enter into runs on a device's gauge.

There is one meter for all profilers, so that one of them resetting torch's peaks cannot mislead another.
"""

from __future__ import annotations

import atexit
import inspect
import os
import threading
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType

import torch

from lightning_memprof import _faults, _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import line_tracer
from lightning_memprof.memlab import _targets


@dataclass(eq=False)
class Function:
    """What one profiler knows of one function."""

    code: CodeType
    name: str
    source: dict[int, str]
    # Weak, because a closure can hold tensors.
    original: weakref.ref[FunctionType] | None
    wanted_peaks: set[str] = field(default_factory=set)
    lines: dict[tuple[int, torch.device], _native.Line] = field(
        default_factory=lambda: defaultdict(_native.Line)
    )
    hits: Counter[tuple[int, torch.device]] = field(default_factory=Counter)
    calls: int = 0


@dataclass(eq=False)
class Profile:
    device: torch.device
    # By the identity of their code.
    functions: dict[int, Function] = field(default_factory=dict)
    # Why some calls may be missing.
    interruption: str | None = None


def source_of(code: CodeType) -> dict[int, str]:
    """Read when a function is added, since its file may be edited while the job runs."""
    try:
        lines, first = inspect.getsourcelines(code)
    except (OSError, SyntaxError, TypeError):
        return {}
    return {number: text.rstrip() for number, text in enumerate(lines, max(first, 1))}


_Run = tuple[Profile, _targets.Gauge, int]
_set_compiler = torch_internals.compiler_switch()


class Meter:
    def __init__(self) -> None:
        self._profiles: list[Profile] = []
        self._tracer: line_tracer.Tracer | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        """A forked child hears nothing from its parent's gauges, and may find the lock taken."""
        self._lock = threading.RLock()
        self._gauges: dict[torch.device, _targets.Gauge] = {}
        # By the identity of their frame.
        self._runs: dict[int, list[_Run]] = {}

    def is_on(self, profile: Profile) -> bool:
        return profile in self._profiles

    def turn_on(self, profile: Profile) -> None:
        """Also takes up a change in the profile's functions or device."""
        with self._lock:
            self.note_displacement()
            if not self.is_on(profile):
                self._profiles = [*self._profiles, profile]
            self._update()
            if profile.functions and self._tracer is not None:
                self._gauge(_targets.now(profile.device))
                self._tracer.join()

    def turn_off(self, profile: Profile) -> None:
        with self._lock:
            self.note_displacement()
            self._profiles = [other for other in self._profiles if other is not profile]
            for key, runs in list(self._runs.items()):
                self._abandon([run for run in runs if run[0] is profile])
                self._runs[key] = [run for run in runs if run[0] is not profile]
            self._update()

    def turn_all_off(self) -> None:
        for profile in self._profiles:
            self.turn_off(profile)

    def note_displacement(self) -> None:
        if self._tracer is not None and self._tracer.was_displaced():
            self._interrupt("a debugger, another tracer or an interrupt removed the profiler's tracer")

    def start(self, frame: FrameType) -> None:
        if id(frame.f_code) in _targets.EMPTIES_THE_CACHE:
            for gauge in list(self._gauges.values()):
                gauge.cache_was_emptied = True
        self._move(frame, frame.f_lineno, starts=True)

    def line(self, frame: FrameType, number: int) -> None:
        if id(frame) in self._runs:
            self._move(frame, number, starts=False)

    def stop(self, frame: FrameType) -> None:
        if id(frame) in self._runs:
            self._move(frame, None, starts=False)

    def _update(self) -> None:
        codes = [function.code for profile in self._profiles for function in profile.functions.values()]
        if codes:
            self._tracer = self._tracer or line_tracer.tracer(self)
            self._tracer.follow([*codes, *_targets.EMPTIES_THE_CACHE.values()])
        elif self._tracer is not None:
            self._tracer.close()
            self._tracer, self._gauges, self._runs = None, {}, {}

    def _interrupt(self, reason: str) -> None:
        for profile in self._profiles:
            profile.interruption = profile.interruption or reason

    def _gauge(self, device: torch.device) -> _targets.Gauge:
        gauge = self._gauges.get(device)
        if gauge is None:
            gauge = self._gauges[device] = _targets.Gauge(device)
        return gauge

    @staticmethod
    def _abandon(runs: list[_Run]) -> None:
        for _, gauge, run in runs:
            gauge.native.abandon(run)

    def _move(self, frame: FrameType, number: int | None, *, starts: bool) -> None:
        compiler = _set_compiler(None)
        try:
            with self._lock:
                self._end_and_begin(frame, number, starts)
        except Exception as error:
            _faults.warn_stopped(error)
            self._interrupt(f"the profiler stopped: {error}")
            self.turn_all_off()
        finally:
            _set_compiler(compiler)

    def _end_and_begin(self, frame: FrameType, number: int | None, starts: bool) -> None:
        code, ending = frame.f_code, self._runs.pop(id(frame), [])
        if starts:
            # A frame whose end was missed has left its address to this one.
            self._abandon(ending)
            ending = []
        beginning = [
            (profile, self._gauge(_targets.now(profile.device)), function)
            for profile in self._profiles
            if number is not None and (function := profile.functions.get(id(code))) is not None
        ]
        for gauge in {each[1] for each in ending + beginning}:
            gauge.read()
        for _, gauge, run in ending:
            gauge.native.end(run)
        if number is None or not beginning:
            return
        runs = self._runs[id(frame)] = []
        for profile, gauge, function in beginning:
            if not function.wanted_peaks <= gauge.peaks_without_reset:
                gauge.reset_peaks()
            place = (number, gauge.device)
            runs.append((profile, gauge, gauge.native.begin(function.lines[place])))
            if not starts:
                function.hits[place] += 1
            elif number == code.co_firstlineno:
                function.calls += 1


torch_internals.skip_all_in_compiler(Meter, *line_tracer.CALLED_BY_PYTHON)

METER = Meter()
# A tracer that is still on while Python shuts down finds its modules gone.
atexit.register(METER.turn_all_off)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=METER._start_afresh)
