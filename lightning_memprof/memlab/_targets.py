"""The device that a line profile measures, and what can be measured there. Nothing here starts CUDA."""

from __future__ import annotations

import inspect
from types import CodeType, FunctionType
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._core import recorder
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import selfcheck
from lightning_memprof._tensors import storages
from lightning_memprof.memlab import _scan
from lightning_memprof.memlab._columns import ALLOCATED_PEAK, DEFAULT_COLUMNS, HITS, NET, Column

Target = int | str | torch.device
CPU = torch.device("cpu")
CURRENT_GPU = torch.device("cuda")

_CPU_STATS = ("allocated_bytes.all", "active_bytes.all", "allocation.all")
_ASYNC = "cudaMallocAsync"
_ASYNC_STATS = ("allocated_bytes.all", "active_bytes.all", "reserved_bytes.all")


def _emptying_code() -> list[CodeType]:
    owners = (torch.cuda, getattr(torch, "accelerator", None))
    functions = (inspect.unwrap(each.empty_cache) for each in owners if each and hasattr(each, "empty_cache"))
    return [function.__code__ for function in functions if isinstance(function, FunctionType)]


# By identity. The tap hears nothing when these hand memory back.
EMPTIES_THE_CACHE = {id(code): code for code in _emptying_code()}


def resolve(target: Target) -> torch.device:
    """The default, GPU 0, stands for the CPU where there is no GPU."""
    if type(target) is int and target == 0 and torch.cuda.device_count() == 0:
        return CPU
    device = parse(target)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"lines can be measured on the CPU or a CUDA GPU, not on {device}")
    return device


def parse(target: Target) -> torch.device:
    if isinstance(target, bool) or not isinstance(target, int | str | torch.device):
        raise TypeError(f"a device is a GPU's index, a torch.device or its name, not {target!r}")
    if isinstance(target, int):
        # Checked first, because torch keeps an index in one byte.
        return torch.device("cuda", _existing(target))
    try:
        device = torch.device(target)
    except RuntimeError as error:
        raise ValueError(f"{target!r} is not a device, such as 'cpu' or 'cuda:0'") from error
    if device.type == "cuda":
        _existing(device.index or 0)
    return CPU if device.type == "cpu" else device


def _existing(index: int) -> int:
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    return index


def now(device: torch.device) -> torch.device:
    """Spells a device as a tensor made on it now would."""
    if device != CURRENT_GPU:
        return device
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def tap_obstacle(device: torch.device) -> str | None:
    if device == CPU:
        return selfcheck.obstacles().cpu
    return backend_obstacle() or selfcheck.obstacles().cuda


def backend_obstacle() -> str | None:
    backend = torch.cuda.get_allocator_backend()
    return None if backend == "native" else f"torch's {backend} allocator does not report its blocks"


def why_not_measured(device: torch.device, column: Column) -> str | None:
    if column.name == HITS:
        return None
    if device == CPU:
        return tap_obstacle(CPU) or (None if column.stat in _CPU_STATS else "the CPU has no such figure")
    backend = torch.cuda.get_allocator_backend()
    has_levels = backend == _ASYNC and column.stat in _ASYNC_STATS
    if backend != "native" and not (has_levels and column.measure in ("current", "peak", "net")):
        return f"torch's {backend} allocator does not keep that figure"
    if (
        column.name != NET
        and torch.cuda.is_initialized()
        and column.name not in torch.cuda.memory_stats(device)
    ):
        return "torch.cuda.memory_stats() has no such key here"
    return None


def has_statistics() -> bool:
    """A pluggable allocator, which can be put in until CUDA starts, raises if asked for them."""
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() in ("native", _ASYNC)


class Gauge:
    """Follows a device for as long as it exists."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._gpu: int | None = None if device == CPU else device.index
        tapped = tap_obstacle(device) is None
        self.native = _native.Gauge(self._gpu, tapped)
        self.peaks_without_reset = {*DEFAULT_COLUMNS, *([ALLOCATED_PEAK] if tapped else [])}
        self._has_stats = self.cache_was_emptied = False
        if self._gpu is None and tapped:
            self._adopt()

    def read(self) -> None:
        if not (self.native.needs_reading() or self.cache_was_emptied):
            return
        self.cache_was_emptied = False
        stats: dict[str, Any] = {}
        if self._gpu is not None and (self._has_stats or has_statistics()):
            self._has_stats, stats = True, torch_internals.cuda_stats(self._gpu)
        self.native.read(stats)

    def reset_peaks(self) -> None:
        """Only straight after `read`."""
        if self._has_stats:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self.native.reset_peaks()

    def _adopt(self) -> None:
        """torch keeps no total for the CPU, so releasing an older tensor would count for nothing."""
        with torch_internals.without_torch_function():
            parts = [part for tensor in _scan.live_tensors() for part in _scan.parts(tensor)]
            ours = [part for part in parts if part.device == CPU and storages.reports_its_free(part.tensor)]
        # Only a recording knows of what autograd has saved.
        recorded = recorder.live_blocks("cpu") or []
        blocks = [(part.address, part.size) for part in ours]
        self.native.adopt(blocks + [(block.address, block.size) for block in recorded])
