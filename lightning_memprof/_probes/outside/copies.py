"""Lists the large data in a rank's private memory, so that the report can see which all ranks have."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lightning_memprof import _native
from lightning_memprof._internals import python as python_internals
from lightning_memprof._probes.outside.census import Census, Options, Part, Weight
from lightning_memprof._probes.outside.job import Job

# Less than the report would mention, so that data in a few pieces is still named piece by piece.
_LARGE_BYTES = 16 << 20
_NOTABLE = Weight(_LARGE_BYTES, _LARGE_BYTES, math.inf, math.inf, math.inf, math.inf)


def record(outside: _native.Outside, job: Job) -> None:
    roots = job.roots()
    # Each rank needs its own optimizer and its own DDP buckets.
    needed = {root.name for root in roots if root.kind == "model"}
    # A forked rank shares what the launcher had loaded.
    is_forked = python_internals.is_forked_child()
    options = Options(whole_process=False, notable=_NOTABLE, exclusive=is_forked, digests=True)
    for root in Census(roots, job.code.own, options, None if is_forked else job.recorder).roots():
        for part in _largest_parts(root) if root.steps[0] not in needed else ():
            if not part.is_model:
                outside.add_large_data(part.path, _bytes(part), part.digest)


def _bytes(part: Part) -> int:
    return int(part.weight.host + part.weight.tensors)


def _largest_parts(part: Part) -> Iterator[Part]:
    if sum(map(_bytes, part.children.values())) * 2 < _bytes(part) or "[*]" in part.children:
        yield part
    else:
        for child in part.children.values():
            yield from _largest_parts(child)
