"""The decorators, and the one profiler that they share."""

from __future__ import annotations

import atexit
import functools
import itertools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from lightning_memprof.memlab import _columns, _targets
from lightning_memprof.memlab._line_profiler import Columns, LineProfiler
from lightning_memprof.memlab._meter import Function

P = ParamSpec("P")
R = TypeVar("R")

_at_exit: dict[Function, tuple[_columns.Column, ...]] = {}


@functools.cache
def _shared() -> LineProfiler:
    atexit.register(_print_at_exit)
    return LineProfiler()


def _print_at_exit() -> None:
    for function, columns in _at_exit.items():
        _print(function, columns)


def _print(function: Function, columns: tuple[_columns.Column, ...]) -> None:
    print(_shared()._table([function], columns), end="", flush=True)


def _watch(func: object, columns: tuple[_columns.Column, ...]) -> Function | None:
    function = _shared()._add(func, columns)
    _shared().enable()
    return function


def profile(func: Callable[P, R], columns: Columns = _columns.DEFAULT_COLUMNS) -> Callable[P, R]:
    """Profiles every call of `func`, and prints its table when Python exits."""
    if not callable(func) and not isinstance(func, classmethod | property):
        raise TypeError(f"profile takes a function, not {func!r}")
    parsed = _columns.parse(columns)
    if (function := _watch(func, parsed)) is not None:
        _at_exit[function] = parsed
    return func


def profile_every(
    output_interval: int = 1, enable: bool = True, columns: Columns = _columns.DEFAULT_COLUMNS
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Profiles every call of a function, and prints its table so far after each `output_interval` calls."""
    if not isinstance(output_interval, int):
        raise TypeError(f"write @profile_every(N) with a number of calls, not {output_interval!r}")
    if output_interval < 1:
        raise ValueError(f"output_interval must be at least 1, not {output_interval}")
    parsed = _columns.parse(columns)

    def decorate(func: Callable[P, R]) -> Callable[P, R]:
        if not enable or _watch(func, parsed) is None:
            return func
        calls = itertools.count(1)

        @functools.wraps(func)
        def counted(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            # The call may come on a new thread, or after the profiler was cleared.
            function = _watch(func, parsed) if _shared().enabled else None
            result = func(*args, **kwargs)
            if next(calls) % output_interval == 0 and function is not None:
                _print(function, parsed)
            return result

        return counted

    return decorate


def set_target_gpu(gpu_id: _targets.Target) -> None:
    """Chooses the device that the decorators measure, from the next line on. `"cpu"` is allowed."""
    _shared().target_gpu = gpu_id


def clear_global_line_profiler() -> None:
    """Forgets the decorators' figures, and the functions under `@profile`."""
    _shared().clear()
    _at_exit.clear()
