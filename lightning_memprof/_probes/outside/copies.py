"""Lists the large data in a rank's private memory, so that the report can see which all ranks have."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._internals import containers
from lightning_memprof._internals import python as python_internals
from lightning_memprof._probes.outside.search import Job
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import census, links
from lightning_memprof._tensors.holders.scales import Scales, Weight

# Less than the report would mention, so that data in a few pieces is still named piece by piece.
_LARGE_BYTES = 16 << 20
_NOTABLE = Weight(_LARGE_BYTES, _LARGE_BYTES, math.inf, math.inf, math.inf)
# A digest reads this many objects, and this many runs of bytes of each buffer.
_DIGEST_OBJECTS, _RUNS, _RUN_BYTES = 200, 8, 64


def record(outside: _native.Outside, job: Job) -> None:
    roots = job.roots()
    # Each rank needs its own optimizer and its own DDP buckets.
    needed = {root.name for root in roots if root.kind == "model"}
    # A forked rank shares what the launcher had loaded.
    is_forked = python_internals.is_forked_child()
    scales = Scales((lambda _: None) if is_forked else job.block_bytes, exclusive=is_forked)
    for root in census.take(roots, scales, _NOTABLE).roots:
        for part in _largest_parts(root) if root.steps[0] not in needed else ():
            with census.undisturbed():
                objects = census.objects_at(part, roots)
                if objects and not issubclass(type(objects[0]), torch.nn.Module | torch.nn.Parameter):
                    outside.add_large_data(part.path, _bytes(part), _digest(objects))


def _bytes(part: census.Part) -> int:
    return int(part.weight.host + part.weight.tensors)


def _largest_parts(part: census.Part) -> Iterator[census.Part]:
    if sum(map(_bytes, part.children.values())) * 2 < _bytes(part) or links.ANY in part.children:
        yield part
    else:
        for child in part.children.values():
            yield from _largest_parts(child)


def _digest(objects: list[Any]) -> int:
    waiting, digest = deque(objects), 0
    for _ in range(_DIGEST_OBJECTS):
        if not waiting:
            break
        value = waiting.popleft()
        if (sample := _sample(value)) is not None:
            digest = zlib.crc32(sample, digest)
        elif containers.length(value) and not issubclass(type(value), set | frozenset):
            waiting.extend(each for item in containers.sample(value, _RUNS) for each in item)
        else:
            waiting.extend(child for _, child in links.links(value))
    return digest


def _sample(value: Any) -> bytes | None:
    """Some of the bytes of a number, a text, an array or a tensor."""
    kind = type(value)
    if kind in (int, float):
        return str(hash(value)).encode()
    if kind in (str, bytes, bytearray):
        return repr(value[:: len(value) // _RUN_BYTES + 1]).encode(errors="replace")
    if issubclass(kind, links.array_class()) and not links.array_member(value, "dtype").hasobject:
        stride = links.array_member(value, "size") // _RUN_BYTES + 1
        return bytes(links.array_member(value, "flat")[::stride].tobytes())
    if issubclass(kind, torch.Tensor):
        with suppress(RuntimeError):
            address, (size, _) = storages.address(value), storages.on_the_cpu(value)
            if address and size:
                starts = range(0, size, size // _RUNS + 1)
                return b"".join(ctypes.string_at(address + at, min(_RUN_BYTES, size - at)) for at in starts)
        return b""
    return None
