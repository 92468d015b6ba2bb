"""The private names of torch.compile that lead from its generated code back to the source."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from typing import NamedTuple

_CACHE = "torch._inductor.codecache"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?: {4}(.*))?')


class SourceFrame(NamedTuple):
    file: str
    line: int
    function: str
    # The line as it read when it was compiled, which may have been in another process. It can be empty.
    text: str


def is_loaded() -> bool:
    return _CACHE in sys.modules


def source_of(file: str, line: int) -> list[SourceFrame]:
    """The stack that a line of Inductor's was compiled from, outermost first.

    It is empty for any other file, and for a line that Inductor has no record of.
    """
    cache = getattr(sys.modules.get(_CACHE), "PyCodeCache", None)
    starts, tracebacks = getattr(cache, "linemaps", {}).get(file) or ((), ())
    stretch = bisect_right(starts, line)
    frames = _FRAME.findall(tracebacks[stretch - 1] or "") if stretch else []
    return [SourceFrame(file, int(line), function, text.strip()) for file, line, function, text in frames]
