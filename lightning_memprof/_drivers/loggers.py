"""What the frameworks' loggers get from the profiler, and which folder it takes from them."""

from __future__ import annotations

from typing import Any

from lightning_memprof import _native
from lightning_memprof._probes import host

_MIB = 1 << 20
# In the order of `Recorder.take_recent`.
_TOTALS = ("peak", "allocated", "reserved", "device_used")


def take_figures(recorder: _native.Recorder, device: str) -> dict[str, float]:
    """The peaks are those since the last call. The recorder has all of it already, so nothing is synced."""
    totals, phase_peaks = recorder.take_recent(device)
    known = [(name, size) for name, size in zip(_TOTALS, totals, strict=True) if size is not None]
    if (resident := host.resident_bytes()) is not None:
        known.append(("host", resident))
    known += [(f"peak_{phase}", size) for phase, size in phase_peaks]
    return {f"{name}_mib": size / _MIB for name, size in known}


def _is(logger: Any, *names: str) -> bool:
    return any(base.__name__ in names for base in type(logger).__mro__)


def owns_its_folder(logger: Any) -> bool:
    """MLflow takes each folder in its file store for an experiment."""
    return _is(logger, "MLFlowLogger")


def folder_of(logger: Any) -> str | None:
    """The log folder of one of Lightning's loggers, as `Trainer.log_dir` chooses it."""
    versioned = _is(logger, "TensorBoardLogger", "CSVLogger")
    folder = (
        None if owns_its_folder(logger) else getattr(logger, "log_dir" if versioned else "save_dir", None)
    )
    return str(folder) if folder else None
