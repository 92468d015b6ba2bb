"""Says where a walk of the job's objects starts, and for how long it goes on. The walk is `rust/objects`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.earlier_models import EarlierModel
from lightning_memprof._tensors.module_tree import ModuleTree
from lightning_memprof._tensors.owners import Model
from lightning_memprof._vocabulary import HolderKind, RootKind

# The processor time of one walk. With what comes before and after it, the job pauses for under half a second.
WALK_S = 0.4


class Root(NamedTuple):
    """One of the framework's objects. The job's own variables are found by the walk."""

    name: str
    value: Any
    root_kind: RootKind
    # How it holds all that lies behind it, where that is known beforehand.
    kind: HolderKind = "other"


class OwnCode(NamedTuple):
    """Says whose variables are the job's."""

    # The model's package, even if it is installed.
    package: str
    # The prefixes of all other code's files.
    foreign: tuple[str, ...]


def package_of(model: Model) -> str:
    return python_internals.package_of(type(model.root)) if isinstance(model, ModuleTree) else "__main__"


def record(
    growth: _native.Growth,
    roots: Sequence[Root],
    model: Model,
    code: OwnCode,
    batch: object,
    earlier: Sequence[EarlierModel],
) -> tuple[list[tuple[str, bool, int, str]], bool]:
    """Returns what the `earlier` models still have, and whether the walk may have missed a holder."""
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    has_gpu = torch.cuda.is_initialized()
    gpu_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if has_gpu else 0
    with torch_internals.without_torch_function():
        return growth.find_holders(
            roots,
            (list(model.modules()), batch, earlier),
            code,
            (host_bytes, gpu_bytes),
            WALK_S,
            storages.dense_parts,
        )
