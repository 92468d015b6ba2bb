"""Tells the recorder whose code a frame is.

A line is a stack's innermost frame outside torch, the framework, this package and the standard
library. So model code from other packages, such as transformers, counts.
"""

from __future__ import annotations

import linecache
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals.library import Library, Marker
from lightning_memprof._probes import traffic

_PACKAGE = __name__.partition(".")[0]
_RECOMPUTES = (
    Marker("_changes/checkpoint.py", "_recompute", "", "recomputes"),
    Marker("_changes/pieces.py", "backward", "", "recomputes"),
)
_OURS = Library((_PACKAGE,), (_PACKAGE,), _RECOMPUTES)


class Code(NamedTuple):
    """All that the recorder is told of the job's code."""

    paths: Sequence[tuple[str, bool]] = ()
    markers: Sequence[Marker] = ()
    cells: Sequence[tuple[str, str | None, str]] = ()
    # Folders and packages, each with whether the user calls it their own.
    overrides: Sequence[tuple[str, bool]] = ()


def paths(libraries: Sequence[Library]) -> list[tuple[str, bool]]:
    """Prefixes of file names, each with whether its frames can be lines. The longest decides."""
    installed: set[str] = {
        sysconfig.get_path("purelib"),
        sysconfig.get_path("platlib"),
        *site.getsitepackages(),
    }
    standard = Path(os.__file__).parent
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    not_lines = [
        *(
            folder
            for library in (_OURS, torch_internals.LIBRARY, *libraries)
            for name in library.packages
            for folder in _folders(name)
        ),
        # Lightning logs through this base class. The metrics themselves are lines.
        *(folder + "metric.py" for folder in _folders("torchmetrics")),
        _prefix(standard),
        _prefix(compiled) if compiled else str(Path(tempfile.gettempdir(), "torchinductor_")),
        "<frozen ",
    ]
    # Installed packages often lie inside the standard library's folder.
    lines = [_prefix(folder) for folder in (*installed, str(standard / "site-packages"))]
    return [(_valid(path), False) for path in not_lines] + [(_valid(path), True) for path in lines]


def markers(libraries: Sequence[Library]) -> list[Marker]:
    dataclass_constructors = Marker("<string>", "__init__", "", "generated")
    return [
        dataclass_constructors,
        Marker(_valid(traffic.__file__), "__torch_dispatch__", "", "watches"),
        Marker("<eval_with_key>", None, torch_internals.COMPILED, "compiled"),
        *(
            marker._replace(path=_valid(folder + marker.path.replace("/", os.sep)))
            for library in (_OURS, torch_internals.LIBRARY, *libraries)
            for package in library.marked
            for folder in _folders(package)
            for marker in library.markers
        ),
    ]


def own_prefixes(package: str, overrides: Sequence[tuple[str, bool]]) -> tuple[str, ...]:
    """Those of the model's package, and of what the user calls their own code."""
    names = [package, *(text for text, own in overrides if own)]
    return tuple(each for name in names for each in ([name] if Path(name).is_absolute() else _folders(name)))


def source_in_no_file() -> dict[str, list[str]]:
    """Its lines, by its stand-in for a file's name. `linecache` has it with no time of change."""
    entries = ((name, entry) for name, entry in linecache.cache.copy().items() if isinstance(name, str))
    return {name: entry[2] for name, entry in entries if len(entry) == 4 and entry[1] is None}


def cells() -> list[tuple[str, str | None, str]]:
    """IPython's cells and their like: the stand-in for a file's name, the name for people, and the text."""
    return [
        (_valid(name), _cell_name(name), "".join(lines).encode(errors="replace").decode())
        for name, lines in source_in_no_file().items()
        if not name.startswith("<eval_with_key>")
    ]


def _cell_name(file: str) -> str | None:
    """As in IPython's tracebacks: "Cell In[3]"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    words = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return " ".join(words) if words else None


def _folders(package: str) -> list[str]:
    """Where a package lies. It is not imported: Lightning's twin would change the job's logging."""
    top, *below = package.split(".")
    if top in sys.modules:
        folders = getattr(sys.modules[top], "__path__", ())
    else:
        folders = getattr(PathFinder.find_spec(top), "submodule_search_locations", None) or ()
    return [_prefix(Path(folder, *below)) for folder in folders]


def _prefix(folder: str | Path) -> str:
    return str(folder).rstrip(os.sep) + os.sep


def _valid(path: str) -> str:
    """Spells bytes that are not Unicode as the tap does."""
    return "".join("\ufffd" if "\ud800" <= character <= "\udfff" else character for character in path)
