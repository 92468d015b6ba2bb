"""Lists a model's modules as `named_modules` does, which fails if another thread adds one meanwhile."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals


class ModuleTree:
    def __init__(self, root: torch.nn.Module, name: str = "") -> None:
        self.root = root
        self._name = name

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        seen: dict[int, torch.nn.Module] = {}
        stack = [(self._name, self.root)]
        while stack:
            path, module = stack.pop()
            if id(module) not in seen:
                seen[id(module)] = module
                yield path, module
                for key, part in reversed(containers.items(torch_internals.own_modules(module))):
                    if part is not None:
                        stack.append((f"{path}.{key}" if path else key, part))

    def modules(self) -> Iterator[torch.nn.Module]:
        return (module for _, module in self.named_modules())
