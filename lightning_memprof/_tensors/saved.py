"""Gives blocks the shape and dtype of the tensors that autograd has saved in them.

Just before backward, the loss's graph holds the step's activations. Each block is described from its own
tensor, and never from another step's, so a shape is right or absent. Only a step that is setting a peak is
looked at.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages

# A job whose steps repeat sets its peaks within this many looks, which are exempt from the budget.
_FREE_LOOKS = 4
# Later looks take at most one part in this many of the time.
_BUDGET = 1000
# A look takes about 10 microseconds for a node. Those nearest to the loss come first.
_MAX_NODES = 10_000
# A smaller block is never among the largest of a job whose memory matters.
_MIN_BYTES = 1 << 16


class SavedTensors:
    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        self._looks = 0
        self._next_look = 0.0

    def describe(self, losses: object) -> None:
        """`losses` is what backward is about to be called on: a tensor, or several."""
        started = time.monotonic()
        if (self._looks >= _FREE_LOOKS and started < self._next_look) or not self._recorder.has_new_peak():
            return
        self._looks += 1
        owners: dict[int, _native.Owner] = {}
        with torch_internals.without_torch_function():
            for node, tensor in _saved(losses):
                # A tensor with no memory of its own, as inside vmap, refuses some of these reads.
                with suppress(RuntimeError):
                    if _fills_a_large_block(tensor) and (address := storages.address(tensor)):
                        dtype = str(tensor.dtype).removeprefix("torch.")
                        owner = _native.Owner("activations", node, None, tuple(tensor.shape), dtype)
                        owners.setdefault(address, owner)
        self._recorder.tag(list(owners.items()))
        now = time.monotonic()
        self._next_look = now + (now - started) * _BUDGET


def _saved(losses: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Each saved tensor, with the name of its node. No unpack hook is run."""
    roots = (torch_internals.graph_of(loss) for _, loss in storages.tensors_in(losses, "", objects=False))
    # The nodes are kept, since one that Python has dropped would come back with another identity.
    seen: dict[int, Any] = {id(root): root for root in roots if root is not None}
    queue = deque(seen.values())
    while queue:
        node = queue.popleft()
        # A node that an earlier backward has run refuses to show what it held.
        with suppress(RuntimeError):
            held = torch_internals.saved_by(node)
            if held is None:
                return
            edges = node.next_functions
            # Only a leaf's node has no edges. It holds the leaf, and saves nothing.
            yield from ((type(node).__name__, tensor) for tensor in held if edges)
            for earlier, _ in edges:
                if earlier is not None and id(earlier) not in seen and len(seen) < _MAX_NODES:
                    seen[id(earlier)] = earlier
                    queue.append(earlier)


def _fills_a_large_block(tensor: torch.Tensor) -> bool:
    """The shape of a slice or of a broadcast would not be the block's."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.nbytes < _MIN_BYTES or tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
