"""Records how the job is set up, as far as the diagnoses need to know."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals


class Settings(NamedTuple):
    """What only a driver knows. None where it is unknown or has no bound."""

    batch_size: int | None = None
    epoch_steps: int | None = None
    validation_steps: int | None = None
    total_steps: int | None = None
    mixed_precision: bool = False


def record(recorder: _native.Recorder, settings: Settings) -> None:
    benchmark = bool(torch.backends.cudnn.benchmark)
    recorder.set_settings(settings, benchmark, _has_expandable_segments(), _workspace_sizes())


def _workspace_sizes() -> list[int]:
    """The sizes of cuBLAS's workspaces, in the versions of torch that take one anew for each call."""
    getters = (
        getattr(torch.backends.cuda, f"{name}_workspace_size", None) for name in ("cublas", "cublaslt")
    )
    return [getter() for getter in getters if getter is not None and torch.cuda.is_initialized()]


def _has_expandable_segments() -> bool:
    variables = (os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return "expandable_segments:True" in ",".join([*variables, torch_internals.allocator_settings()]).replace(
        " ", ""
    )
