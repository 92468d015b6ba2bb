"""How a library's code is described to the recorder, which books work to the user's lines."""

from __future__ import annotations

from typing import Literal, NamedTuple

# `MarkerKind` in rust/recorder/src/sites/rules.rs says what each means.
MarkerKind = Literal[
    "starts",
    "names",
    "communicates",
    "differentiates",
    "recomputes",
    "compiled",
    "compiles",
    "generated",
    "watches",
    "wraps",
]


class Marker(NamedTuple):
    """Library code that gives a label to the work under it."""

    # The start of a file's path. In a `Library`, that is from the folder of the marked package.
    path: str
    # None stands for every function there.
    function: str | None
    label: str
    kind: MarkerKind


class Library(NamedTuple):
    # No frame in these packages is one of the user's lines.
    packages: tuple[str, ...]
    # The packages that each have the code of `markers`.
    marked: tuple[str, ...]
    markers: tuple[Marker, ...]
