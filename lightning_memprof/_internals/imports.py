"""Acts once a module has been imported, without importing it. It is loaded at start-up, so it stays light."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watch:
    """Finds nothing itself."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self._action = action

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, load = spec.loader, spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            load(module)
            self._action()

        vars(loader)["exec_module"] = load_and_act
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    """A module has one such action. It runs now if the module is there already."""
    if name in sys.modules:
        action()
    elif not any(isinstance(finder, _Watch) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watch(name, action))
