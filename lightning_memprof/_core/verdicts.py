"""Asks the report's code about a segment of this job, without putting the job at risk.

Nobody knows beforehand how much memory a report takes, and Rust aborts the process when an allocation fails.
So where the system may refuse one, the report is made in a process of its own.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

from lightning_memprof import _native

# Far longer than any segment's report takes, unless its disk has stopped answering.
_TIMEOUT_S = 30
# It loads the extension alone, which takes milliseconds.
_PROGRAM = """
import importlib.util, json, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
args, kwargs = json.loads(sys.argv[3])
print(json.dumps(getattr(native, sys.argv[2])(*args, **kwargs)))
"""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _allocations_can_fail() -> bool:
    if sys.platform != "linux":
        return False
    import resource

    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return True
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def ask(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Calls a function of the extension, whose arguments and result must survive JSON."""
    if not _allocations_can_fail():
        return function(*args, **kwargs)
    command = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        _PROGRAM,
        _native.__file__,
        function.__name__,
        json.dumps([args, kwargs]),
    ]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"reading the recording took more than {_TIMEOUT_S} s") from None
    if child.returncode != 0:
        raise RuntimeError(f"the process that reads the recording ended with code {child.returncode}")
    return cast(_Result, json.loads(child.stdout))
