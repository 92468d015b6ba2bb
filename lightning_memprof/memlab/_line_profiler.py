"""Measures the memory of chosen functions, line by line."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import IO, Any

from lightning_memprof.memlab import _columns, _targets
from lightning_memprof.memlab._meter import METER, Function, Profile, source_of
from lightning_memprof.memlab._table import LineTable

Columns = str | Iterable[str]
Selection = Callable[..., Any] | str | Iterable[Callable[..., Any] | str]


class LineProfiler:
    """Measures a device's memory on each line of `functions`, while it is enabled.

    Args:
        functions: Functions or methods. A decorated one stands for the function inside.
        target_gpu: A GPU's index, a `torch.device`, `"cpu"`, or `"cuda"` for the GPU that is current at
            each line. Without a GPU, 0 means the CPU.
        columns: What `display` shows by default. Naming a `.peak` here that the tap does not see makes
            it exact, by resetting torch's peak counters at every line.
    """

    def __init__(
        self,
        *functions: Callable[..., Any],
        target_gpu: _targets.Target = 0,
        columns: Columns = _columns.DEFAULT_COLUMNS,
    ) -> None:
        self._columns = _columns.parse(columns)
        self._profile = Profile(_targets.resolve(target_gpu))
        self._target = target_gpu
        for function in functions:
            self._add(function, self._columns)

    @property
    def target_gpu(self) -> _targets.Target:
        """A change applies to the lines that begin after it."""
        return self._target

    @target_gpu.setter
    def target_gpu(self, target: _targets.Target) -> None:
        self._profile.device, self._target = _targets.resolve(target), target
        self._refresh()

    @property
    def enabled(self) -> bool:
        return METER.is_on(self._profile)

    def add_function(self, func: Callable[..., Any]) -> None:
        self._add(func, self._columns)
        self._refresh()

    def enable(self) -> None:
        METER.turn_on(self._profile)

    def disable(self) -> None:
        METER.turn_off(self._profile)

    def clear(self) -> None:
        """Forgets the figures and the functions."""
        self._profile.functions, self._profile.interruption = {}, None
        self._refresh()

    def display(self, func: Selection | None = None, columns: Columns | None = None) -> LineTable:
        """The figures so far, as a table that shows itself as text or in a notebook.

        Args:
            func: A function, its qualified name, or several. By default, all.
            columns: `net_bytes`, `hits`, or keys of `torch.cuda.memory_stats()`.
        """
        return self._table(self._select(func), self._columns if columns is None else _columns.parse(columns))

    def print_stats(
        self, func: Selection | None = None, columns: Columns | None = None, stream: IO[str] | None = None
    ) -> None:
        """Writes `display(func, columns)` to `stream`, or to the standard output."""
        (sys.stdout if stream is None else stream).write(str(self.display(func, columns)))

    def __enter__(self) -> LineProfiler:
        self.enable()
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned rank's, has the same functions and no figures, and is disabled."""
        known = (each.original and each.original() for each in self._profile.functions.values())
        names = [column.name for column in self._columns]
        return functools.partial(type(self), target_gpu=self._target, columns=names), tuple(
            filter(None, known)
        )

    def _add(self, func: object, columns: Iterable[_columns.Column]) -> Function | None:
        inner = _innermost(func)
        if inner is None:
            warnings.warn(f"{func!r} is not a Python function, so its lines cannot be profiled", stacklevel=3)
            return None
        code = inner if isinstance(inner, CodeType) else inner.__code__
        function = self._profile.functions.get(id(code))
        if function is None:
            name = getattr(inner, "__qualname__", code.co_name)
            outer = getattr(func, "__func__", func)
            original = weakref.ref(outer) if isinstance(outer, FunctionType) else None
            function = self._profile.functions[id(code)] = Function(code, name, source_of(code), original)
        function.wanted_peaks.update(column.name for column in columns if column.measure == "peak")
        return function

    def _table(self, functions: list[Function], columns: tuple[_columns.Column, ...]) -> LineTable:
        METER.note_displacement()
        return LineTable(functions, columns, self._profile.interruption)

    def _refresh(self) -> None:
        if self.enabled:
            self.enable()

    def _select(self, selection: Selection | None) -> list[Function]:
        functions = list(self._profile.functions.values())
        if selection is None:
            return functions
        chosen = []
        is_one = isinstance(selection, str) or callable(selection)
        for wanted in selection if isinstance(selection, Iterable) and not is_one else [selection]:
            inner = _innermost(wanted)
            code = getattr(inner, "__code__", inner)
            matches = [each for each in functions if each.code is code or each.name == wanted]
            if functions and not matches:
                names = ", ".join(each.name for each in functions)
                raise ValueError(f"{wanted!r} is not being profiled. These are: {names}")
            chosen += matches
        return chosen


def _innermost(func: Any) -> FunctionType | CodeType | None:
    """The function under methods, partials, properties and decorators that use `functools.wraps`."""
    for _ in range(sys.getrecursionlimit()):
        if isinstance(func, functools.partial):
            func = func.func
        elif isinstance(func, property):
            func = func.fget
        elif inspect.ismethod(func):
            func = func.__func__
        elif hasattr(func, "__wrapped__"):
            func = func.__wrapped__
        else:
            break
    return func if isinstance(func, FunctionType | CodeType) else None
