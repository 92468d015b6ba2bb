"""Names tensors after the model and the optimizers that hold them, and numbers the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof.memlab import _scan
from lightning_memprof.memlab._inventory import Named


class Numbers:
    """Lets a tensor that has no name keep its number from one report to the next."""

    def __init__(self) -> None:
        self._count = itertools.count()
        self._before: dict[tuple[int, int, int], str] = {}
        self._now: dict[tuple[int, int, int], str] = {}

    def next_report(self) -> None:
        self._before, self._now = self._now, {}

    def name(self, tensor: torch.Tensor, part: _scan.Part) -> str:
        # By the next report, the identity alone may be another tensor's.
        key = (id(tensor), part.address, part.size)
        self._now[key] = self._before.get(key) or f"{type(tensor).__name__}{next(self._count)}"
        return self._now[key]


def name_all(
    model: torch.nn.Module | None, optimizers: list[torch.optim.Optimizer], numbers: Numbers
) -> list[Named]:
    """Every part of every live tensor once: the model's first, and a gradient after its tensor."""
    members: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for tensor, name in () if model is None else _members(model, "", ()):
        members.setdefault(id(tensor), (tensor, []))[1].append(name)
    tensors = _scan.live_tensors(tensor for tensor, _ in members.values())
    numbers.next_report()
    listing = _Listing(tensors, numbers)
    for tensor, names in members.values():
        listing.add(tensor, names)
    for optimizer in optimizers:
        for parameter, state in list(vars(optimizer).get("state", {}).items()):
            owner = listing.add(parameter, []) if issubclass(type(parameter), torch.Tensor) else None
            for name, tensor in _state(f"{type(optimizer).__name__}.{owner or 'state'}", state):
                listing.add(tensor, [name])
    # What belongs to another tensor waits, so as to be named after it.
    owned = {id(each) for each in map(_scan.gradient, tensors) if each is not None} | listing.inner_tensors()
    for tensor in sorted(tensors, key=lambda each: id(each) in owned):
        listing.add(tensor, [])
    return list(listing.found.values())


class _Listing:
    def __init__(self, tensors: list[torch.Tensor], numbers: Numbers) -> None:
        self._numbers = numbers
        # All three are by a tensor's identity.
        self._parts = {id(tensor): _scan.parts(tensor) for tensor in tensors}
        self._names: dict[int, str] = {}
        self.found: dict[int, Named] = {}

    def inner_tensors(self) -> set[int]:
        return {
            id(part.tensor) for key, parts in self._parts.items() for part in parts if id(part.tensor) != key
        }

    def add(self, tensor: torch.Tensor, names: list[str]) -> str | None:
        """Lists a tensor and its gradient, unless they are listed. Returns its name, if it has one."""
        parts = self._parts.get(id(tensor)) or _scan.parts(tensor)
        if parts and id(tensor) not in self._names and id(tensor) not in self.found:
            numbered, names = not names, names or [self._numbers.name(tensor, parts[0])]
            self._names[id(tensor)] = names[0]
            for part in parts:
                first, *others = (name + part.suffix for name in names)
                self.found.setdefault(id(part.tensor), Named(part, first, tuple(others), numbered))
            if (gradient := _scan.gradient(tensor)) is not None:
                self.add(gradient, [f"{names[0]}.grad"])
        return self._names.get(id(tensor))


def _members(
    module: torch.nn.Module, prefix: str, above: tuple[int, ...]
) -> Iterator[tuple[torch.Tensor, str]]:
    """As `named_parameters` and `named_buffers`, which a subclass may override, but with every name."""
    own = (*torch_internals.own_parameters(module).items(), *torch_internals.own_buffers(module).items())
    yield from ((tensor, prefix + name) for name, tensor in own if tensor is not None)
    above = (*above, id(module))
    for name, child in torch_internals.own_modules(module).items():
        if child is not None and id(child) not in above:
            yield from _members(child, f"{prefix}{name}.", above)


def _state(prefix: str, state: object) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in dict.items(state) if isinstance(state, dict) else [("state", state)]:
        yield from _native.tensors_in(value, f"{prefix}.{key}", objects=False)
