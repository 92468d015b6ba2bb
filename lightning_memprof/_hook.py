"""Teaches Lightning `Trainer(profiler="memlab")` and Fabric the callback, through their entry points.

Lightning calls these at the start of every `Trainer()` and `Fabric()` in the environment, whether or not it
is profiled. They must be quick, must never raise, and add no callback themselves. An installation's
metadata names this module, and Lightning does not guard its import, so it must not move.
"""

import contextlib
from typing import Any

from lightning_memprof import _faults
from lightning_memprof._core import script_run
from lightning_memprof._drivers.lightning import bases
from lightning_memprof._internals import lightning as lightning_internals


def unified() -> list[Any]:
    return _install("lightning.pytorch")


def standalone() -> list[Any]:
    return _install("pytorch_lightning")


def unified_fabric() -> list[Any]:
    return _watch_fabric("lightning.fabric")


def standalone_fabric() -> list[Any]:
    return _watch_fabric("lightning_fabric")


def _watch_fabric(namespace: str) -> list[Any]:
    if script_run.destination() is not None or bases.RecordingCallback.__subclasses__():
        try:
            from lightning_memprof._drivers.script import fabric

            fabric.watch(namespace)
        except BaseException as error:
            _faults.warn_stopped(error)
    return []


def _install(namespace: str) -> list[Any]:
    with contextlib.suppress(Exception):
        lightning_internals.intercept_profiler_argument(namespace, _prepare)
    return []


def _prepare(trainer: Any, profiler: Any) -> Any:
    """Sees each new Trainer's `profiler` argument, and returns the one to use."""
    by_name = isinstance(profiler, str) and profiler.lower() == "memlab"
    try:
        return _join(trainer, profiler, by_name=by_name)
    except BaseException as error:
        _faults.warn_stopped(error)
        return None if by_name else profiler


def _join(trainer: Any, profiler: Any, *, by_name: bool) -> Any:
    in_a_recording = script_run.destination() is not None
    callback_is_loaded = bool(bases.RecordingCallback.__subclasses__())
    if not (by_name or in_a_recording or callback_is_loaded):
        return profiler
    from lightning_memprof._drivers.lightning import run
    from lightning_memprof._drivers.lightning.callback import MemProfCallback
    from lightning_memprof._drivers.lightning.profiler import MemLabProfiler

    bases.bind()
    run.of(trainer)
    if by_name:
        profiler = MemLabProfiler()
    if isinstance(profiler, MemLabProfiler):
        profiler._attach(trainer)
    elif in_a_recording:
        MemLabProfiler(traffic=False)._attach(trainer)
    for callback in (each for each in trainer.callbacks if isinstance(each, MemProfCallback)):
        ours = (
            profiler._combined_with(callback._options)
            if isinstance(profiler, MemLabProfiler)
            else callback._options
        )
        callback._locate = run.finder(trainer, ours.folder)
    return profiler
