"""Teaches Lightning `Trainer(profiler="memlab")`, through its callback-factory entry points.

Lightning calls these at the start of every `Trainer()` in the environment, whether or not it is
profiled. They must be quick, must never raise, and add no callback themselves.
"""

import contextlib
import sys
from typing import Any

from lightning_memprof import _private, _script


def unified() -> list[Any]:
    return _install("lightning.pytorch")


def standalone() -> list[Any]:
    return _install("pytorch_lightning")


def _install(namespace: str) -> list[Any]:
    with contextlib.suppress(Exception):
        _private.intercept_profiler_argument(namespace, _prepare)
    return []


def _prepare(trainer: Any, profiler: Any) -> Any:
    """Sees each new Trainer's `profiler` argument, and returns the one to use."""
    if isinstance(profiler, str) and profiler.lower() == "memlab":
        from lightning_memprof._profiler import MemLabProfiler

        profiler = MemLabProfiler()
    in_a_recording = _script.run() is not None
    if in_a_recording or "lightning_memprof._callback" in sys.modules:
        from lightning_memprof import _bases, _run
        from lightning_memprof._profiler import MemLabProfiler

        _bases.bind()
        _run.of(trainer)
        if isinstance(profiler, MemLabProfiler):
            profiler._attach(trainer)
        elif in_a_recording:
            MemLabProfiler(traffic=False)._attach(trainer)
    return profiler
