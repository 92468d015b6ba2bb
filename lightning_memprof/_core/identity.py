"""Who records a segment, and into which run."""

from __future__ import annotations

import platform
import socket
import sys
from dataclasses import dataclass, field

import torch

from lightning_memprof import _native
from lightning_memprof._internals.lightning import NAMESPACES
from lightning_memprof._vocabulary import Framework, StageKind


def _versions() -> str:
    loaded = [(name, sys.modules.get(name.partition(".")[0])) for name in NAMESPACES]
    versions = [
        ("lightning-memprof", _native.VERSION),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        *((name, getattr(package, "__version__", "?")) for name, package in loaded if package is not None),
    ]
    return ", ".join(f"{name} {version}" for name, version in versions)


@dataclass(frozen=True)
class Identity:
    run_folder: str
    run_id: str
    global_rank: int
    local_rank: int
    world_size: int
    stage: StageKind
    framework: Framework
    # Both are empty where the framework cannot say.
    training_device: str = ""
    strategy: str = ""
    host: str = field(default_factory=socket.gethostname)
    versions: str = field(default_factory=_versions)
