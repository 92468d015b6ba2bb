"""Where a walk starts, and the way by which it came to an object."""

from __future__ import annotations

from typing import Any, NamedTuple

from lightning_memprof._vocabulary import HolderKind, RootKind


class Root(NamedTuple):
    name: str
    value: Any
    root_kind: RootKind
    # How it holds all that lies behind it, where that is known beforehand.
    kind: HolderKind = "other"


class Trail(NamedTuple):
    kind: HolderKind
    root_kind: RootKind
    # The variable or attribute that the user could clear. It is empty until the path reaches one.
    root: str
    path: str
    # The innermost variable on the path that a closure captured.
    closure_variable: str | None = None
