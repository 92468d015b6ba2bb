"""Proves, once in each process, that the tap and its stack reader tell the truth here."""

from __future__ import annotations

import atexit
import functools
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from lightning_memprof import _native

_PROBE_BYTES = 4099


class Obstacles(NamedTuple):
    """Why each part cannot work, or None where it can."""

    cpu: str | None
    cuda: str | None
    transfers: str | None
    stacks: str | None


TURNED_OFF = Obstacles(*["the tap was turned off with tap=False"] * 4)


@functools.cache
def obstacles() -> Obstacles:
    atexit.register(_native.stop_reading_stacks)
    cpu, cuda, transfers = _native.install_tap()
    return Obstacles(cpu or _check_cpu(), cuda, transfers, check_stacks())


def _check_cpu() -> str | None:
    address, events = _native.observe(
        lambda: torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu").data_ptr()
    )
    if (address, _PROBE_BYTES) in events and (address, None) in events:
        return None
    return "the tap did not see a test allocation, so torch is not using its default CPU allocator"


def check_stacks() -> str | None:
    if hasattr(sys, "getobjects"):
        return "the objects of this debug build of Python have another layout"
    try:
        read, expected = _native.read_stack(), _describe(sys._getframe())
    except RuntimeError as error:
        return str(error)
    # Paths are not compared whole: the two readers spell invalid Unicode differently.
    same = [(function, line) for _, function, line in read] == expected and read[0][0].endswith(
        Path(__file__).name
    )
    return None if same else f"the frames of Python {sys.version.split()[0]} are not laid out as expected"


def _describe(frame: FrameType | None) -> list[tuple[str, int]]:
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return frames
