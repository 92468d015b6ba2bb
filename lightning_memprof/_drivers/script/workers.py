"""Under `run`, records the workers of `torch.multiprocessing.spawn` as the ranks of the script's run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_memprof import _faults
from lightning_memprof._core import script_run
from lightning_memprof._drivers.script.ranks import Ranks
from lightning_memprof._drivers.script.session import Session
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import wrapping


@dataclass
class _Worker:
    function: Callable[..., Any]
    count: int

    def __call__(self, index: int, *args: Any) -> Any:
        try:
            session = Session(os.environ[script_run.ROOT_VARIABLE], known=Ranks(index, index, self.count))
        except BaseException as error:
            _faults.warn_stopped(error)
            return self.function(index, *args)
        with session.closing():
            return self.function(index, *args)


def _start(
    original: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **named: Any
) -> Any:
    # Lightning knows its workers' ranks on every node, and they are recorded from its own start.
    is_lightnings = (
        str(getattr(fn, "__module__", "")).partition(".")[0] in lightning_internals.LIBRARY.packages
    )
    return original(fn if is_lightnings else _Worker(fn, nprocs), args, nprocs, *more, **named)


def watch() -> None:
    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        wrapping.around(sys.modules[module], "start_processes", _start)
