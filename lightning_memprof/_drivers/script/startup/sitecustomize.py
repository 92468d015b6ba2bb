"""Python runs this first in a script that `lightning-memprof run` has started, and in its descendants.

torch is not imported here: a script may set variables first that torch reads as it loads.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path


def _start() -> None:
    from lightning_memprof._drivers.script import command

    command.start()


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


# A descendant may be another environment's Python.
if importlib.util.find_spec("lightning_memprof") is not None:
    from lightning_memprof._internals.imports import after_import

    after_import("torch", _start)
_run_the_one_that_this_hides()
