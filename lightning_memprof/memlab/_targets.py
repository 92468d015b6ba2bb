"""The device that a line profile measures, and what can be measured there. Nothing here starts CUDA."""

from __future__ import annotations

from typing import Any

import torch

from lightning_memprof import _native, _private, _selfcheck, _storages
from lightning_memprof.memlab import _scan
from lightning_memprof.memlab._columns import ALLOCATED_PEAK, DEFAULT_COLUMNS, HITS, Column

Target = int | str | torch.device
CPU = torch.device("cpu")

_CPU_STATS = ("allocated_bytes.all", "active_bytes.all", "allocation.all")
_ASYNC = "cudaMallocAsync"
_ASYNC_STATS = ("allocated_bytes.all", "active_bytes.all", "reserved_bytes.all")


def resolve(target: Target) -> torch.device:
    """The default, GPU 0, stands for the CPU where there is no GPU."""
    if isinstance(target, bool) or not isinstance(target, int | str | torch.device):
        raise TypeError(f"a device is a GPU's index, a torch.device or its name, not {target!r}")
    if isinstance(target, int):
        index = target
        if index == 0 and torch.cuda.device_count() == 0:
            return CPU
    else:
        device = parse(target)
        if device.type == "cpu":
            return CPU
        if device.type != "cuda":
            raise ValueError(f"lines can be measured on the CPU or a CUDA GPU, not on {device}")
        index = device.index or 0
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def parse(target: Target) -> torch.device:
    """Spells a device as a tensor on it does."""
    try:
        device = torch.device("cuda", target) if isinstance(target, int) else torch.device(target)
    except RuntimeError as error:
        raise ValueError(f"{target!r} is not a device, such as 'cpu' or 'cuda:0'") from error
    if device.type == "cuda" and ":" not in str(device):
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return CPU if device.type == "cpu" else device


def tap_obstacle(device: torch.device) -> str | None:
    if device == CPU:
        return _selfcheck.obstacles().cpu
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"torch's {backend} allocator does not report its blocks"
    return _selfcheck.obstacles().cuda


def why_not_measured(device: torch.device, column: Column) -> str | None:
    if column.name == HITS:
        return None
    if device == CPU:
        return tap_obstacle(CPU) or (None if column.stat in _CPU_STATS else "the CPU has no such figure")
    backend = torch.cuda.get_allocator_backend()
    has_levels = backend == _ASYNC and column.stat in _ASYNC_STATS
    if backend == "native" or (has_levels and column.measure in ("current", "peak", "net")):
        return None
    return f"torch's {backend} allocator does not keep that figure"


class Gauge:
    """Follows a device for as long as it exists."""

    def __init__(self, device: torch.device) -> None:
        self._gpu: int | None = None if device == CPU else device.index
        tapped = tap_obstacle(device) is None
        self.native = _native.Gauge(self._gpu, tapped)
        self.peaks_without_reset = {*DEFAULT_COLUMNS, *([ALLOCATED_PEAK] if tapped else [])}
        self._has_stats = False
        if self._gpu is None and tapped:
            self._adopt()

    def read(self) -> None:
        stats: dict[str, Any] = {}
        if self._gpu is not None and (self._has_stats or self._find_stats()):
            stats = _private.cuda_stats(self._gpu)
        self.native.read(stats)

    def reset_peaks(self) -> None:
        """Only straight after `read`."""
        if self._has_stats:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self.native.reset_peaks()

    def _find_stats(self) -> bool:
        """A pluggable allocator, which can be put in until CUDA starts, raises if asked for them."""
        self._has_stats = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() in (
            "native",
            _ASYNC,
        )
        return self._has_stats

    def _adopt(self) -> None:
        """torch keeps no total for the CPU, so releasing an older tensor would count for nothing."""
        with _private.without_torch_function():
            parts = [part for tensor in _scan.live_tensors() for part in _scan.parts(tensor)]
            ours = [part for part in parts if part.device == CPU and _storages.reports_its_free(part.tensor)]
            self.native.adopt([(part.address, part.size) for part in ours])
