"""A memory profiler for PyTorch Lightning that is cheap enough to leave on."""

# Every Trainer in the environment imports this package, through `_hook`, and Lightning does not
# guard that import. So nothing is loaded here: not torch, not Lightning, not the extension.

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_memprof._callback import MemProfCallback
    from lightning_memprof._profiler import MemLabProfiler
    from lightning_memprof._report import Finding, Report, StackLine, Table, load

__all__ = ["Finding", "MemLabProfiler", "MemProfCallback", "Report", "StackLine", "Table", "load"]

_HOMES = {
    "Finding": "_report",
    "MemLabProfiler": "_profiler",
    "MemProfCallback": "_callback",
    "Report": "_report",
    "StackLine": "_report",
    "Table": "_report",
    "load": "_report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
