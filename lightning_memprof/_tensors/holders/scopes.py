"""The job's own variables: the locals up the stack, and the globals of its modules."""

from __future__ import annotations

import sys
import traceback
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from lightning_memprof._internals import containers
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import links

_MAX_FRAMES = 200


class Variables(NamedTuple):
    # The locals up the stack, and the globals of those functions' modules.
    running: list[tuple[str, Any]]
    # The globals of the job's other modules, of which a large project has very many.
    imported: list[tuple[str, Any]]


def variables(package: str, foreign: tuple[str, ...]) -> Variables:
    """Code in the `foreign` folders is left out, apart from `package`, which is the model's."""

    def is_own(scope: dict[str, Any]) -> bool:
        name, file = scope.get("__name__"), scope.get("__file__")
        own_package = type(name) is str and name.partition(".")[0] in ("__main__", package)
        return own_package or (type(file) is str and not file.startswith(foreign))

    seen, found = set(), Variables([], [])
    for frame in _frames():
        if is_own(frame.f_globals):
            found.running.extend(links.variables(frame).items())
            if id(frame.f_globals) not in seen:
                seen.add(id(frame.f_globals))
                found.running.extend(_public(frame.f_globals, ""))
    for name, module in containers.items(sys.modules):
        if type(module) is ModuleType and id(vars(module)) not in seen and is_own(vars(module)):
            found.imported.extend(
                _public(storages.attributes(module), "" if name == "__main__" else f"{name}.")
            )
    return found


def locals_of(function: str) -> dict[str, Any]:
    """Those of the innermost running function of that name, whoever's it is."""
    return next((links.variables(frame) for frame in _frames() if frame.f_code.co_name == function), {})


def _frames() -> list[FrameType]:
    """Innermost first. While an exception is handled, the frames that it has left come before the rest."""
    left = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    # Without this frame, which would refer to itself through the list.
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    return left[::-1][:_MAX_FRAMES] + running[-_MAX_FRAMES:]


def _public(scope: dict[str, Any], prefix: str) -> list[tuple[str, Any]]:
    items = containers.items(scope)
    return [
        (prefix + name, value) for name, value in items if type(name) is str and not name.startswith("__")
    ]
