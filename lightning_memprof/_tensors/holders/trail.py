"""Where a walk starts, and the way by which it came to an object."""

from __future__ import annotations

from typing import Any, NamedTuple

from lightning_memprof._vocabulary import Feature, HolderKind, RootKind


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
    # The innermost variable on the path that a closure captured, or that is local to a paused function.
    closure_variable: str | None = None
    # The innermost feature of a library that the path runs through.
    feature: Feature | None = None
    # Under `save_hyperparameters`, the name of the argument.
    argument: str | None = None
