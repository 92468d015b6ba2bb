"""What a search needs to know of its process's code and objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_memprof import _native
from lightning_memprof._internals.library import Marker
from lightning_memprof._tensors.holders import OwnCode, Root


class JobCode(NamedTuple):
    """A spawned worker gets it by pickle."""

    # The recorder's rules for frames.
    paths: Sequence[tuple[str, bool]]
    markers: Sequence[Marker]
    own: OwnCode
    # The prefixes of the job's own code that is installed.
    installed: tuple[str, ...]


class Job(NamedTuple):
    roots: Callable[[], Sequence[Root]]
    code: JobCode
    # A loader's worker has none.
    recorder: _native.Recorder | None
