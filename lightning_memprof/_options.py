"""The arguments of the callback and of the profiler, checked when they are given."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# These hand a script's `own_code`, `library_code` and `name` to its Trainers and to the ranks that it
# launches.
CODE_VARIABLE = "LIGHTNING_MEMPROF_CODE"
NAME_VARIABLE = "LIGHTNING_MEMPROF_NAME"
_MAX_NAME = 200

Code = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
# Each package's name or absolute path, with whether it is the user's own.
CodeOverrides = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Options:
    dirpath: str | None
    traffic: bool
    tap: bool
    log_metrics: bool
    code: CodeOverrides = ()
    name: str | None = None

    @classmethod
    def checked(
        cls,
        dirpath: object,
        traffic: object,
        tap: object,
        log_metrics: object,
        code: CodeOverrides = (),
        name: object = None,
    ) -> Options:
        if dirpath is not None and not isinstance(dirpath, str | os.PathLike):
            raise TypeError(f"dirpath must be a path or None, not {dirpath!r}")
        for flag, value in (("traffic", traffic), ("tap", tap), ("log_metrics", log_metrics)):
            if not isinstance(value, bool):
                raise TypeError(f"{flag} must be True or False, not {value!r}")
        return cls(
            None if dirpath is None else os.fsdecode(dirpath),
            bool(traffic),
            bool(tap),
            bool(log_metrics),
            code,
            run_name(name),
        )


def run_name(given: object) -> str | None:
    if given is not None and not isinstance(given, str):
        raise TypeError(f"name must be text or None, not {given!r}")
    if given is not None and len(given) > _MAX_NAME:
        raise ValueError(f"name has {len(given)} characters, and may have {_MAX_NAME}")
    return None if given is None else given.encode(errors="replace").decode().strip() or None


def code_overrides(own_code: Code, library_code: Code) -> CodeOverrides:
    found = []
    for argument, given in (("own_code", own_code), ("library_code", library_code)):
        if given is None:
            continue
        for item in [given] if isinstance(given, str) or not isinstance(given, Iterable) else given:
            if not isinstance(item, str | os.PathLike):
                raise TypeError(f"{argument} takes packages' names and paths, not {item!r}")
            is_package = (
                isinstance(item, str)
                and not item.endswith(".py")
                and all(map(str.isidentifier, item.split(".")))
            )
            path = Path(item).expanduser()
            if not is_package and not (item and path.exists()):
                raise ValueError(
                    f"{argument} has {item!r}, which is neither a package's name nor a path that exists"
                )
            found.append((str(item) if is_package else os.path.abspath(path), argument == "own_code"))  # noqa: PTH100
    return tuple(found)


def inherited_code_overrides() -> CodeOverrides:
    return tuple((text, own) for text, own in json.loads(os.environ.get(CODE_VARIABLE) or "[]"))
