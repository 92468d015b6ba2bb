"""Tells the recorder whose code a frame is.

A line is a stack's innermost frame outside torch, Lightning, this package and the standard
library. So model code from other packages, such as transformers, counts.
"""

from __future__ import annotations

import linecache
import os
import site
import sys
import sysconfig
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from lightning_memprof import _bases, _private

_LIBRARIES = (
    "torch",
    "functorch",
    "triton",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "lightning_memprof",
)


def paths() -> list[tuple[str, bool]]:
    """Prefixes of file names, each with whether its frames can be lines. The longest decides."""
    installed: set[str] = {
        sysconfig.get_path("purelib"),
        sysconfig.get_path("platlib"),
        *site.getsitepackages(),
    }
    standard = Path(os.__file__).parent
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    not_lines = [
        *(folder for name in _LIBRARIES for folder in _folders(name)),
        # Lightning logs through this base class. The metrics themselves are lines.
        *(folder + "metric.py" for folder in _folders("torchmetrics")),
        _prefix(standard),
        _prefix(compiled) if compiled else str(Path(tempfile.gettempdir(), "torchinductor_")),
        "<frozen ",
    ]
    # Installed packages often lie inside the standard library's folder.
    lines = [_prefix(folder) for folder in (*installed, str(standard / "site-packages"))]
    return [(_valid(path), False) for path in not_lines] + [(_valid(path), True) for path in lines]


def markers() -> list[tuple[str, str | None, str, str]]:
    tables = [
        ("torch", _private.TORCH_MARKERS),
        *((name, _private.LIGHTNING_MARKERS) for name in _bases.NAMESPACES),
    ]
    dataclass_constructors = ("<string>", "__init__", "", "generated")
    return [
        dataclass_constructors,
        (_valid(str(Path(__file__).with_name("_traffic.py"))), "__torch_dispatch__", "", "watches"),
        ("<eval_with_key>", None, _private.COMPILED, "names"),
        *(
            (_valid(folder + path.replace("/", os.sep)), function, label, kind)
            for package, table in tables
            for folder in _folders(package)
            for path, function, label, kind in table
        ),
    ]


def cells() -> list[tuple[str, str]]:
    """Source that is in no file, by name. IPython keeps its cells in `linecache`, with no time of change."""
    entries = ((name, entry) for name, entry in linecache.cache.copy().items() if isinstance(name, str))
    return [
        (_valid(name), "".join(entry[2]).encode(errors="replace").decode())
        for name, entry in entries
        if len(entry) == 4 and entry[1] is None and not name.startswith("<eval_with_key>")
    ]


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
