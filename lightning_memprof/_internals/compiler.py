"""The private names of torch.compile that lead from its generated code back to the source."""

from __future__ import annotations

import sys

_CACHE = "torch._inductor.codecache"


def is_loaded() -> bool:
    return _CACHE in sys.modules


def source_of(file: str, line: int) -> list[tuple[str, int, str]]:
    """The stack that a line of Inductor's was compiled from, outermost first: file, line and function.

    It is empty for any other file, and for a line that Inductor has no record of.
    """
    cache = getattr(sys.modules.get(_CACHE), "PyCodeCache", None)
    # Inductor's function remembers every question, and raises for a graph that has no records.
    if cache is None or not getattr(cache, "linemaps", {}).get(file):
        return []
    frames = cache.stack_frames_for_code(file, line) or []
    return [(frame["filename"], frame["line"], frame["name"]) for frame in reversed(frames)]
