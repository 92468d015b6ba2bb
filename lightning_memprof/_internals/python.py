"""What Python's standard library has no public way to say."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any


def children() -> list[int]:
    """`multiprocessing.active_children` would also reap them, behind the data loader's back."""
    return [child.pid for child in list(vars(sys.modules["multiprocessing.process"])["_children"])]


def inherited_settings() -> dict[str, Any]:
    """Each `multiprocessing.Process` copies this as it is made, and a spawned one gets it by pickle."""
    settings: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return settings


def is_forked_child() -> bool:
    """Whether `multiprocessing` made this process by a plain fork."""
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    started_by = method or multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.parent_process() is not None and started_by == "fork"


def package_of(kind: type) -> str:
    module = type.__getattribute__(kind, "__dict__").get("__module__")
    return module.partition(".")[0] if type(module) is str else ""
