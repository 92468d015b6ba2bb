"""Finds a script's models, which nobody hands over. They are only referred to weakly."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_memprof._drivers.script.search import InstanceSearch
from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals.lightning import outside_fabric
from lightning_memprof._tensors.module_tree import ModuleTree


class Models:
    def __init__(self) -> None:
        self.search = InstanceSearch()
        # Whether the gradients are views of DDP's buckets. None without DDP.
        self.bucket_view: bool | None = None
        self._roots: list[tuple[str, weakref.ref[torch.nn.Module]]] = []

    def find(self) -> None:
        """A search may not see all objects, so the models that are known stay known."""
        known = (reference() for _, reference in self._roots)
        found = [*(root for root in known if root is not None), *self.search.instances_of(torch.nn.Module)]
        modules = [module for module in found if torch_internals.is_built(module)]
        tables = (containers.items(torch_internals.own_modules(module)) for module in modules)
        parts = {id(part) for table in tables for _, part in table}
        tops = [
            torch_internals.unwrapped(outside_fabric(module)) for module in modules if id(module) not in parts
        ]
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if wrappers:
            self.bucket_view = all(vars(each).get("gradient_as_bucket_view") for each in wrappers)
        # Nor need it have seen the modules between a model and one of its parts.
        inner = {id(part) for top in tops for path, part in ModuleTree(top).named_modules() if path}
        roots = {id(top): top for top in tops if id(top) not in inner and _has_own_weights(top)}.values()
        seen: Counter[str] = Counter()
        self._roots = []
        for root in roots:
            name = type(root).__name__
            seen[name] += 1
            name += f"_{seen[name]}" * (seen[name] > 1)
            self._roots.append((name * (len(roots) > 1), weakref.ref(root)))

    def all_evaluate(self) -> bool:
        """Whether there are models, and each is in evaluation mode."""
        roots = (reference() for _, reference in self._roots)
        return {vars(root).get("training") is False for root in roots if root is not None} == {True}

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """With several models, a path begins with its model's class."""
        for name, reference in self._roots:
            if (root := reference()) is not None:
                yield from ModuleTree(root, name).named_modules()

    def modules(self) -> Iterator[torch.nn.Module]:
        return (module for _, module in self.named_modules())


def _has_own_weights(module: torch.nn.Module) -> bool:
    """The compiler's graphs only borrow theirs."""
    owned = (torch_internals.own_parameters(part) for part in ModuleTree(module).modules())
    return not isinstance(module, torch.fx.GraphModule) and any(owned)
