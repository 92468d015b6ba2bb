"""Tells which exceptions mean that memory ran out, and records those that torch's allocators did not raise.

CUDA and its libraries take some memory by themselves. When they find none, torch raises a plain
`RuntimeError`, and only its text says why.
"""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress

import torch

from lightning_memprof import _native
from lightning_memprof._probes.gpus import Gpus

# The text of torch's own allocators, which TorchScript, the compiler and a loader pass on in another class.
_OF_TORCH = re.compile(r"CUDA out of memory|DefaultCPUAllocator: .*memory")
# The first match names the library, so CUDA's general words come last.
_OF_LIBRARIES = {
    "cuBLAS": re.compile("CUBLAS_STATUS_ALLOC_FAILED"),
    "cuDNN": re.compile("CUDNN_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED"),
    "cuFFT": re.compile("CUFFT_ALLOC_FAILED"),
    "cuSOLVER": re.compile("CUSOLVER_STATUS_ALLOC_FAILED"),
    "cuSPARSE": re.compile("CUSPARSE_STATUS_ALLOC_FAILED"),
    "NCCL": re.compile(r"Cuda failure (2 )?'out of memory'|Failed to CUDA [cm]alloc"),
    "CUDA": re.compile(
        r"(CUDA( driver)? error|\[CUDA\]): out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    ),
}
# How far `raise ... from` is followed. A chain can be a circle.
_MAX_CAUSES = 8


def means_out_of_memory(exception: BaseException) -> bool:
    return any(_is_of_an_allocator(each) or _library(each) for each in _causes(exception))


def record_refusal(recorder: _native.Recorder, gpus: Gpus, exception: BaseException) -> None:
    """Does nothing unless it was CUDA or one of its libraries that found no memory."""
    for each in _causes(exception):
        if _is_of_an_allocator(each):
            return
        if (library := _library(each)) is not None:
            _native.PostMortem(recorder).add_refusal(library, _stack(each), *gpus.current())
            return


def _causes(exception: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if exception is None:
            return
        yield exception
        exception = exception.__cause__


def _is_of_an_allocator(exception: BaseException) -> bool:
    if isinstance(exception, OSError):
        return exception.errno == errno.ENOMEM
    known = isinstance(exception, torch.cuda.OutOfMemoryError | MemoryError)
    return known or _OF_TORCH.search(_runtime_text(exception)) is not None


def _library(exception: BaseException) -> str | None:
    text = _runtime_text(exception)
    return next((name for name, words in _OF_LIBRARIES.items() if words.search(text)), None)


def _runtime_text(exception: BaseException) -> str:
    """All of torch's errors from CUDA are `RuntimeError`s. Another class would only be quoting one."""
    with suppress(Exception):
        if isinstance(exception, RuntimeError):
            return str(exception)
    return ""


def _stack(exception: BaseException) -> list[tuple[str, int, str]]:
    """Outermost first. A traceback begins where it was caught, so that frame's callers are added."""
    below = list(traceback.walk_tb(exception.__traceback__))
    caller = below[0][0].f_back if below else None
    above = [] if caller is None else list(traceback.walk_stack(caller))
    return [
        (frame.f_code.co_filename.encode(errors="replace").decode(), line or 0, frame.f_code.co_name)
        for frame, line in (*reversed(above), *below)
    ]
