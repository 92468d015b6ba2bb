"""Python runs this first in a script that `lightning-memprof run` has started, and in its descendants.

torch is not imported here: a script may set variables first that torch reads as it loads.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class _AfterTorch:
    """Finds nothing itself, and has the recording start once torch has been loaded."""

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, load = spec.loader, spec.loader.exec_module

        def load_and_start(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            load(module)
            # A descendant may be another environment's Python.
            if importlib.util.find_spec("lightning_memprof") is not None:
                from lightning_memprof._drivers.script import command

                command.start()

        vars(loader)["exec_module"] = load_and_start
        return spec


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


sys.meta_path.insert(0, _AfterTorch())
_run_the_one_that_this_hides()
