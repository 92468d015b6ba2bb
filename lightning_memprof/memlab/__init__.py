"""pytorch_memlab's API on this package's engine. Importing it changes nothing in the process."""

from typing import Any

from lightning_memprof.memlab._courtesy import Courtesy
from lightning_memprof.memlab._decorators import (
    clear_global_line_profiler,
    profile,
    profile_every,
    set_target_gpu,
)
from lightning_memprof.memlab._line_profiler import LineProfiler
from lightning_memprof.memlab._reporter import MemReporter

__all__ = [
    "Courtesy",
    "LineProfiler",
    "MemReporter",
    "clear_global_line_profiler",
    "profile",
    "profile_every",
    "set_target_gpu",
]


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext`."""
    from lightning_memprof.memlab._magics import MemlabMagics

    shell.register_magics(MemlabMagics)
