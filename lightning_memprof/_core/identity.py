"""Who records a segment, and into which run."""

from __future__ import annotations

import os
import platform
import re
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lightning_memprof import _native
from lightning_memprof._internals.lightning import NAMESPACES
from lightning_memprof._vocabulary import Framework, StageKind


def _versions() -> str:
    loaded = [
        (name, sys.modules.get(name.partition(".")[0])) for name in (*NAMESPACES, "transformers", "deepspeed")
    ]
    versions = [
        ("lightning-memprof", _native.VERSION),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        *((name, getattr(package, "__version__", "?")) for name, package in loaded if package is not None),
    ]
    return ", ".join(f"{name} {version}" for name, version in versions)


def _script() -> str | None:
    """Not its arguments, which can hold secrets. A module that was run with `-m` goes by its name."""
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    module = getattr(main.get("__spec__"), "name", "").removesuffix(".__main__")
    name = module or Path(str(main.get("__file__") or "")).name
    return name.encode(errors="replace").decode() or None


def _local_ranks() -> int | None:
    """As torchrun or Slurm gives it. Slurm's can be a list, as "4(x2),3"."""
    given = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE"))
    return next(
        (int(match[1]) for text in given if (match := re.fullmatch(r"(\d{1,6})(\(x\d+\))?", text))), None
    )


@dataclass(frozen=True)
class Identity:
    run_id: str
    global_rank: int
    local_rank: int
    world_size: int
    stage: StageKind
    framework: Framework
    # Both are empty where the framework cannot say.
    training_device: str = ""
    strategy: str = ""
    # How many ranks the node has, where that is known.
    local_ranks: int | None = field(default_factory=_local_ranks)
    # `Segment` fills in these three.
    run_folder: str = ""
    # The run inside whose stage this one began.
    outer_run_id: str | None = None
    name: str | None = None
    script: str | None = field(default_factory=_script)
    host: str = field(default_factory=socket.gethostname)
    versions: str = field(default_factory=_versions)
