"""Finds the iterators that gather items and that no variable refers to.

In `for batch in cycle(loader)` only the interpreter's own stack has the iterator, and nothing can read that.
So they are picked out of all of Python's objects.
"""

from __future__ import annotations

import itertools
from types import GeneratorType
from typing import Any

from lightning_memprof._tensors.holders import links
from lightning_memprof._tensors.holders.trail import Root

NAME = "<iterator>"
CLASSES = (itertools.cycle, links.TEE, GeneratorType)


def iterators(found: list[Any], foreign: tuple[str, ...]) -> list[Root]:
    """Generators of code in the `foreign` folders are not the job's."""
    return [
        Root(NAME, each, "variable")
        for each in found
        if type(each) is not GeneratorType
        or not (each.gi_running or each.gi_code.co_filename.startswith(foreign))
    ]
