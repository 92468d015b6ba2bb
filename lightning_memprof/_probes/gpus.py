"""Finds the GPUs that this process uses, and reads torch's allocator statistics for them.

Nothing here may start CUDA or touch a GPU on which the process has no context: a new context costs
half a gigabyte there.
"""

from __future__ import annotations

import ctypes
import uuid
from collections import defaultdict
from dataclasses import dataclass

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals


@dataclass
class _Gpu:
    name: str
    uuid: str | None
    tapped: bool
    # torch's count of bytes ever allocated when the tap began to watch.
    allocated_at_start: int


class Gpus:
    def __init__(self, recorder: _native.Recorder, tap_obstacle: str | None) -> None:
        self._recorder = recorder
        self.tap_obstacle = tap_obstacle
        self._gpus: dict[int, _Gpu] = {}
        self.counted: list[int] = []
        # For each tapped GPU, the bytes that torch had ever reserved and ever given back at the last reading.
        self.turnover: dict[int, tuple[int, int]] = {}
        self._device_count: int | None = None
        self._discover()
        if any(gpu.tapped for gpu in self._gpus.values()):
            self._adopt()

    def read_counters(self) -> None:
        """Called at each phase boundary, for the GPUs that have no tap."""
        for index in self.counted:
            allocated = torch_internals.cuda_stats(index)["allocated_bytes"]["all"]
            self._recorder.read_counters(self._gpus[index].name, allocated["current"], allocated["peak"])

    def read_allocators(self) -> None:
        """Called at each step's end."""
        self._discover()
        for index, gpu in self._gpus.items():
            stats = torch_internals.cuda_stats(index)
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            split = stats["inactive_split_bytes"]["all"]["current"]
            sizes = (allocated["current"], reserved["current"], reserved["peak"], split)
            events = self._recorder.read_allocator(
                gpu.name, sizes, stats["num_alloc_retries"], stats["num_ooms"]
            )
            if gpu.tapped:
                self.turnover[index] = reserved["allocated"], reserved["freed"]
            if gpu.tapped and events == 0 and allocated["allocated"] > gpu.allocated_at_start:
                self._use_counters(index, "torch allocated on this GPU, and the tap saw nothing")

    def _discover(self) -> None:
        if len(self._gpus) == self._device_count or not torch.cuda.is_initialized():
            return
        if self._device_count is None:
            self._device_count = torch.cuda.device_count()
            if (backend := torch.cuda.get_allocator_backend()) != "native":
                self.tap_obstacle = f"torch's {backend} allocator does not report its blocks"
                if backend != "cudaMallocAsync":
                    # A pluggable allocator has no statistics either, and raises if asked for them.
                    self._recorder.declare(f"cuda:{torch.cuda.current_device()}", self.tap_obstacle, None)
                    self._device_count = 0
        for index in range(self._device_count):
            if index not in self._gpus and torch_internals.has_cuda_context(index):
                ever = torch_internals.cuda_stats(index)["allocated_bytes"]["all"]["allocated"]
                gpu = self._gpus[index] = _Gpu(f"cuda:{index}", _uuid(index), True, ever)
                if self.tap_obstacle is None:
                    self._recorder.declare(gpu.name, None, gpu.uuid)
                else:
                    self._use_counters(index, self.tap_obstacle)

    def _use_counters(self, index: int, reason: str) -> None:
        gpu = self._gpus[index]
        gpu.tapped = False
        self._recorder.declare(gpu.name, reason, gpu.uuid)
        self.counted.append(index)
        self.read_counters()

    def _adopt(self) -> None:
        blocks = defaultdict(list)
        for segment in torch.cuda.memory_snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    blocks[segment["device"]].append((address, block["size"]))
                address += block["size"]
        for index, found in blocks.items():
            self._recorder.adopt(f"cuda:{index}", found)


def _uuid(index: int) -> str | None:
    """CUDA's numbers for GPUs are not NVML's, so only the UUID can match them."""
    known = getattr(torch.cuda.get_device_properties(index), "uuid", None)
    return uuid_from_driver(index) if known is None else str(known)


def uuid_from_driver(index: int) -> str | None:
    """For torch 2.4, whose device properties have no UUID."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(raw, device)
    except (OSError, AttributeError):
        return None
    return None if failed else str(uuid.UUID(bytes=raw.raw))
