"""Finds a script's models, which nobody hands over. They are only referred to weakly."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals


class Models:
    def __init__(self) -> None:
        self._roots: list[tuple[str, weakref.ref[torch.nn.Module]]] = []
        self.find()

    def find(self) -> None:
        """Looks at all of Python's objects, so it is called only a few times."""
        modules = [
            module for module in _native.instances_of(torch.nn.Module) if torch_internals.is_built(module)
        ]
        parts = {id(part) for module in modules for part in torch_internals.own_modules(module).values()}
        tops = [torch_internals.unwrapped(module) for module in modules if id(module) not in parts]
        roots = {id(top): top for top in tops if _has_own_weights(top)}.values()
        seen: Counter[str] = Counter()
        self._roots = []
        for root in roots:
            name = type(root).__name__
            seen[name] += 1
            name += f"_{seen[name]}" * (seen[name] > 1)
            self._roots.append((name * (len(roots) > 1), weakref.ref(root)))

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """With several models, a path begins with its model's class."""
        for name, reference in self._roots:
            if (root := reference()) is not None:
                yield from torch.nn.Module.named_modules(root, prefix=name)

    def modules(self) -> Iterator[torch.nn.Module]:
        return (module for _, module in self.named_modules())


def _has_own_weights(module: torch.nn.Module) -> bool:
    """The compiler's graphs only borrow theirs."""
    owned = (torch_internals.own_parameters(part) for part in torch.nn.Module.modules(module))
    return not isinstance(module, torch.fx.GraphModule) and any(owned)
