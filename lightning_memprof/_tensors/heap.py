"""Says which generations of Python's objects can be listed without a long pause.

The collector lists a generation in one call, which no deadline can cut short. So its size is judged first.
"""

from __future__ import annotations

import gc
import sys

GENERATIONS = (0, 1, 2)
# Listing takes about 20 ns an object, and 15 times that where they lie scattered in memory. An object is
# one to three of Python's memory blocks, and torch and Lightning have 1.5 million.
_MAX_BLOCKS = 5_000_000
_MAX_YOUNG_OBJECTS = 500_000


def is_small() -> bool:
    """Whether all generations can be listed."""
    return sys.getallocatedblocks() <= _MAX_BLOCKS


def young_generations() -> tuple[int, ...]:
    """Those that can be listed in any heap. While the collector is off, everything stays in the first."""
    return (0, 1) if gc.get_count()[0] <= _MAX_YOUNG_OBJECTS else (1,)
