"""The arguments of the callback and of the profiler, checked when they are given."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    dirpath: str | None
    traffic: bool
    tap: bool
    log_metrics: bool

    @classmethod
    def checked(cls, dirpath: object, traffic: object, tap: object, log_metrics: object) -> Options:
        if dirpath is not None and not isinstance(dirpath, str | os.PathLike):
            raise TypeError(f"dirpath must be a path or None, not {dirpath!r}")
        for name, value in (("traffic", traffic), ("tap", tap), ("log_metrics", log_metrics)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return cls(
            None if dirpath is None else os.fsdecode(dirpath), bool(traffic), bool(tap), bool(log_metrics)
        )
