"""How much more memory a device could give to this process's tensors."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import torch

from lightning_memprof import _native, _private


def record(evidence: _native.Evidence) -> None:
    with suppress(OSError, LookupError):
        evidence.set_room("cpu", *_of_host(), None)
    # A GPU that has failed raises, and a pluggable allocator has no statistics.
    with suppress(RuntimeError, LookupError):
        # Only the current GPU: these calls would switch to another, or give it a context.
        if torch.cuda.is_initialized() and _private.has_cuda_context(index := torch.cuda.current_device()):
            evidence.set_room(f"cuda:{index}", *_of_gpu(index))


def _of_host() -> tuple[int, bool]:
    """The report applies the cgroup's limit, which the host's samples have."""
    available = _number("/proc/meminfo", "MemAvailable:") * 1024
    limits = []
    for limit, use in (("Max address space", "VmSize:"), ("Max data size", "VmData:")):
        with suppress(LookupError):
            limits.append(_number("/proc/self/limits", limit) - _number("/proc/self/status", use) * 1024)
    room = min([available, *limits])
    return max(room, 0), room < available


def _number(file: str, name: str) -> int:
    return int(re.findall(rf"^{name}\s+(\d+)", Path(file).read_text(errors="replace"), re.MULTILINE)[0])


def _of_gpu(index: int) -> tuple[int, bool, int]:
    free, total = torch.cuda.mem_get_info(index)
    stats = _private.cuda_stats(index)
    allocated, reserved = (stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
    # Before torch 2.6 a cap cannot be read.
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    most = min(reserved + free, int(total * fraction))
    return max(most - allocated, 0), most < reserved + free, allocated
