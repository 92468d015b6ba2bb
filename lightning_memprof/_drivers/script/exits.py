"""Learns that `sys.exit` ended the script, which Python has forgotten by the time that `atexit` runs.

A call is no proof, since the script may catch its exception, and keeping that would keep the script's
tensors. But Python drops an uncaught one when no code is running, and that can be seen.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any


class ExitWatch:
    """Stands in for `sys.exit`. It is no function, so that, like the original, it never becomes a method."""

    def __init__(self) -> None:
        self.uncaught: SystemExit | None = None
        self.calls = 0
        self._original = sys.exit
        functools.update_wrapper(self, sys.exit)
        vars(sys)["exit"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # On another thread, or while Python shuts down, it does not set the exit code.
        thread = threading.main_thread()
        if thread.ident == threading.get_ident() and thread.is_alive():
            self.calls += 1
            # The exception's traceback keeps this frame, and so the witness.
            _witness = _Witness(self, args)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return "exit"


class _Witness:
    def __init__(self, watch: ExitWatch, args: tuple[Any, ...]) -> None:
        self._watch, self._args, self._call = watch, args, watch.calls

    def __del__(self) -> None:
        # An earlier call's exception can last as the context of the latest.
        if self._call == self._watch.calls and sys._getframe().f_back is None:
            self._watch.uncaught = SystemExit(*self._args)


@functools.cache
def watch() -> ExitWatch:
    return ExitWatch()
