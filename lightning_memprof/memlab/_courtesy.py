"""Lends the GPUs' memory to someone else for a while."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_memprof import _faults, _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof.memlab import _scan

_HOST = torch.device("cpu")


@dataclass
class _Moved:
    """Tensors that share a storage, or one sparse tensor."""

    tensors: list[torch.Tensor]
    home: torch.device
    copy: torch.UntypedStorage | None = None
    # Only while something out of Python's reach, such as autograd, keeps it alive anyway.
    original: torch.UntypedStorage | None = None


class Courtesy:
    """Moves every CUDA tensor that Python can reach to the CPU, in place, and later back.

    Unlike the rest of this package, it waits for the GPUs and empties torch's cache.
    """

    def __init__(self) -> None:
        self._moved: list[_Moved] = []

    def yield_memory(self) -> None:
        """Tensors that shared a storage still do. They are kept alive until `restore`."""
        if _native.instances_of(torch.cuda.CUDAGraph)[0]:
            raise RuntimeError(
                "Courtesy cannot move tensors while a CUDA graph exists: its next replay would use their old "
                'addresses. Delete the graph, or call torch.compiler.reset() for mode="reduce-overhead".'
            )
        with torch_internals.without_torch_function():
            for moved in _movable():
                _wait_for(moved.home)
                self._moved.append(moved)
                _leave(moved)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """If a GPU runs out of memory, call it again later: it goes on where it stopped."""
        with torch_internals.without_torch_function():
            known = {id(tensor) for moved in self._moved for tensor in moved.tensors}
            while self._moved:
                _return(self._moved[-1], known)
                _wait_for(self._moved.pop().home)

    def __enter__(self) -> Courtesy:
        try:
            self.yield_memory()
        except BaseException:
            self.restore()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def _is_lent(part: _scan.Part) -> bool:
    return part.device.type == "cuda"


def _wait_for(device: torch.device) -> None:
    """Another stream may still be writing what we copy, or be about to read it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _movable() -> list[_Moved]:
    tensors = _scan.live_tensors()
    # A view keeps its base, and so the storage, even when nothing else names the base.
    bases = (torch_internals.view_base(tensor) for tensor in tensors)
    tensors = list({id(each): each for each in (*tensors, *bases) if each is not None}.values())
    staying = _of_ddp()
    sparse, sharers = [], defaultdict(list)
    for tensor in tensors:
        parts = _scan.parts(tensor)
        if not parts or not _is_lent(first := parts[0]) or (first.device, first.address) in staying:
            continue
        if _scan.attribute(tensor, "layout") is torch.sparse_coo:
            sparse.append(_Moved([tensor], first.device))
        elif first.tensor is tensor and _can_be_rebuilt(tensor):
            sharers[first.device, first.address].append(tensor)
    return [*sparse, *(_Moved(group, device) for (device, _), group in sharers.items())]


def _of_ddp() -> set[tuple[torch.device, int]]:
    """A parameter that changes device loses its gradient accumulator, on which DDP has its hook."""
    wrappers = _native.instances_of(DistributedDataParallel)[0]
    parameters = [each for wrapper in wrappers if hasattr(wrapper, "module") for each in wrapper.parameters()]
    tensors = [*parameters, *(grad for grad in map(_scan.gradient, parameters) if grad is not None)]
    staying = {
        (part.device, part.address) for each in tensors for part in _scan.parts(each) if _is_lent(part)
    }
    if staying:
        _faults.log.warning(
            "Courtesy leaves the parameters and gradients of DistributedDataParallel on the GPU: "
            "moving them would stop the ranks from averaging gradients."
        )
    return staying


def _can_be_rebuilt(tensor: torch.Tensor) -> bool:
    """Memory that torch cannot resize may be another library's, or another process's."""
    odd = _scan.attribute(tensor, "is_nested") or _scan.attribute(tensor, "is_quantized")
    return not (odd or _scan.attribute(tensor, "is_neg")()) and _storage(tensor).resizable()


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = _scan.attribute(tensor, "untyped_storage")()
    return storage


def _leave(moved: _Moved) -> None:
    first = moved.tensors[0]
    if first.is_sparse:
        _carry(first, _HOST)
        return
    original = _storage(first)
    copy = torch.UntypedStorage(original.nbytes(), device=_HOST)
    copy.copy_(original)
    moved.copy, moved.original = copy, original
    for tensor in moved.tensors:
        _point(tensor, copy)
    if not torch_internals.storage_has_other_users(original):
        moved.original = None


def _return(moved: _Moved, known: set[int]) -> None:
    if moved.copy is not None:
        if moved.original is None:
            moved.original = torch.UntypedStorage(moved.copy.nbytes(), device=moved.home)
        moved.original.copy_(moved.copy)
    for tensor in moved.tensors:
        if moved.original is not None and not tensor.is_sparse and _storage(tensor) is moved.copy:
            _point(tensor, moved.original)
        else:
            _carry(tensor, moved.home)
        # A backward pass in the meantime has made it on the CPU.
        gradient = _scan.gradient(tensor)
        if gradient is not None and id(gradient) not in known:
            _carry(gradient, moved.home)


def _carry(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.to(device)


def _point(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Makes a tensor the same view of another storage."""
    with torch.inference_mode(tensor.is_inference()):
        view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        view.set_(storage, tensor.storage_offset(), _scan.attribute(tensor, "shape"), tensor.stride())
        tensor.data = view.conj() if tensor.is_conj() else view
