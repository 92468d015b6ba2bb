"""Finds the containers among the libraries' globals that have tensors in them, for a walk to start from.

The libraries have too many objects for a walk in Python. So they get one census, and only when some growth
has no other holder.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lightning_memprof._tensors.holders import census
from lightning_memprof._tensors.holders.scales import Scales, Weight
from lightning_memprof._tensors.holders.trail import Root

# Half of the least growth for which a holder is looked for this hard.
_NOTABLE = Weight(math.inf, 512 << 10, math.inf, math.inf, math.inf)


def find(roots: Sequence[Root], block_bytes: Callable[[int], int | None]) -> list[census.Part]:
    """What lies behind `roots` is no library's."""
    taken = census.take(roots, Scales(block_bytes, on_any_device=True), _NOTABLE, lambda *_: True)
    parts = (part for root in taken.roots if root.in_library for part in root.descendants())
    return [part for part in parts if part.length is not None]


def as_roots(parts: Sequence[census.Part]) -> list[Root]:
    return [
        Root("".join(part.steps), value, "variable")
        for part in parts
        for value in census.objects_at(part, ())
    ]
