"""What Python's standard library has no public way to say."""

from __future__ import annotations

import sys


def daemon_children() -> list[int]:
    """`multiprocessing.active_children` would also reap them, behind the data loader's back."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return [child.pid for child in children if child.daemon]


def package_of(kind: type) -> str:
    module = type.__getattribute__(kind, "__dict__").get("__module__")
    return module.partition(".")[0] if type(module) is str else ""
