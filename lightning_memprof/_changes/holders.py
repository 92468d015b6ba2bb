"""Finds what a module's forward can change or depend on, beside its tensors' values.

That is the attributes of the module and its parts, the objects and hooks behind them, and the globals, closures
and class attributes that their code names. Each is read as a shallow copy, and can be written back in place.
"""

from __future__ import annotations

import argparse
import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch

from lightning_memprof._changes import code
from lightning_memprof._changes.override import Override
from lightning_memprof._internals import torch as torch_internals

# An attribute can lead to a whole dataset. The nearest objects come first, and a longer container's items
# are not looked into.
_MAX_OBJECTS = 5_000
_MAX_ITEMS = 1_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_ABSENT = object()


class Holder:
    """A dictionary, and what it held."""

    # Its tensors are a module's buffers or attributes.
    is_own = False

    def __init__(self, place: Any) -> None:
        self.place = place
        self.contents = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(self.place.items())

    def write(self, contents: dict[Any, Any]) -> None:
        # A subclass may refuse to change, or do more than that.
        base: Any = OrderedDict if isinstance(self.place, OrderedDict) else dict
        base.clear(self.place)
        for key, value in contents.items():
            base.__setitem__(self.place, key, value)


class _Items(Holder):
    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.place))

    def write(self, contents: dict[Any, Any]) -> None:
        self.place.clear()
        (self.place.update if isinstance(self.place, set) else self.place.extend)(contents.values())


class _Attributes(Holder):
    def __init__(self, place: Any, names: Iterable[str]) -> None:
        self._names = names
        super().__init__(place)

    def read(self) -> dict[Any, Any]:
        return {name: getattr(self.place, name, _ABSENT) for name in self._names}

    def write(self, contents: dict[Any, Any]) -> None:
        for name, now in self.read().items():
            if contents[name] is _ABSENT and now is not _ABSENT:
                delattr(self.place, name)
            elif contents[name] is not now:
                setattr(self.place, name, contents[name])


class _Members(Holder):
    """A module's attributes or buffers, without what torch and FSDP manage."""

    is_own = True

    def __init__(self, place: dict[str, Any], *, under_fsdp: bool) -> None:
        self._under_fsdp = under_fsdp
        super().__init__(place)

    def read(self) -> dict[Any, Any]:
        contents = dict(self.place)
        for name in torch_internals.MODULE_TABLES:
            contents.pop(name, None)
        if self._under_fsdp:
            return {key: each for key, each in contents.items() if not torch_internals.is_fsdp_view(each)}
        return contents

    def write(self, contents: dict[Any, Any]) -> None:
        for name in self.read().keys() - contents.keys():
            del self.place[name]
        self.place.update(contents)


class _Namespace:
    """Gives a function's globals as attributes."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


Variables = list[tuple[object, list[str]]]


def _variables(function: object, owner: type | None) -> Variables:
    """The variables outside a function that it, or what it calls, can reach."""
    found: dict[int, tuple[object, dict[str, None]]] = {}
    for each in code.functions_under(function, owner):
        for place, values in code.scopes_of(each, owner):
            for name, value in values.items():
                is_code = isinstance(value, type | ModuleType) or hasattr(type(value), "__get__")
                if not is_code and not name.startswith("__"):
                    found.setdefault(id(place), (place, {}))[1][name] = None
    return [(_Namespace(at) if type(at) is dict else at, list(names)) for at, names in found.values()]


class Search:
    """It remembers which variables each class's `forward` names."""

    def __init__(self) -> None:
        self._of_class: dict[type, Variables] = {}

    def run(self, module: torch.nn.Module, roots: list[Any]) -> tuple[list[Holder], list[Any]]:
        """The holders, and the objects in them that hold nothing that can be read: generators, say."""
        parts = list(module.modules())
        holders = [holder for part in parts for holder in self._of_module(part)]
        for kind in dict.fromkeys(map(type, parts)):
            if kind not in self._of_class:
                self._of_class[kind] = _variables(getattr(kind, "forward", None), kind)
            holders += (_Attributes(*each) for each in self._of_class[kind])
        seen, opaque = {*map(id, parts), *(id(holder.place) for holder in holders)}, []
        waiting = deque([roots, *(holder.contents.values() for holder in holders)])
        most = len(seen) + _MAX_OBJECTS
        while waiting and len(seen) < most:
            for value in waiting.popleft():
                if type(value) in _ATOMS or id(value) in seen or isinstance(value, torch.Tensor):
                    continue
                seen.add(id(value))
                found = list(self._of_object(value, waiting))
                holders += found
                waiting += (each.contents.values() for each in found if len(each.contents) <= _MAX_ITEMS)
                opaque += [] if found else [value]
        return holders, opaque

    def _of_module(self, module: torch.nn.Module) -> Iterator[Holder]:
        if torch_internals.is_distributed_wrapper(module) or not torch_internals.is_built(module):
            return
        under_fsdp = torch_internals.is_under_fsdp(module)
        yield _Members(vars(module), under_fsdp=under_fsdp)
        if buffers := torch_internals.own_buffers(module):
            yield _Members(buffers, under_fsdp=False)
        # FSDP swaps the parameters, and adds hooks, by a schedule of its own.
        if not under_fsdp and (parameters := torch_internals.own_parameters(module)):
            yield Holder(parameters)
        yield from map(Holder, filter(None, torch_internals.forward_hooks(module)))

    def _of_object(self, value: Any, waiting: deque[Any]) -> Iterator[Holder]:
        """What cannot change, and only leads to other objects, adds those to `waiting`."""
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            # A module that is kept outside the tree, such as the parent. A callback is often a method of one.
            yield from self._of_module(value)
        elif issubclass(kind, dict):
            yield Holder(value)
        elif issubclass(kind, list | set | deque):
            yield _Items(value)
        elif issubclass(kind, tuple):
            waiting.append(value[:_MAX_ITEMS])
        elif kind is Override:
            waiting.append([value.previous])
        elif kind is functools.partial:
            waiting.append([value.func, *value.args, *value.keywords.values()])
        elif kind in (FunctionType, MethodType, BuiltinMethodType):
            receiver = getattr(value, "__self__", None)
            waiting.append([receiver, *(getattr(value, "__defaults__", None) or ())])
            yield from (_Attributes(*each) for each in _variables(value, type(receiver)))
        elif kind in (SimpleNamespace, argparse.Namespace) or not (
            code.is_infrastructure(kind.__module__) or issubclass(kind, type | enum.Enum | ModuleType)
        ):
            if kind.__dictoffset__:
                yield Holder(object.__getattribute__(value, "__dict__"))
            if slots := _slots(kind):
                yield _Attributes(value, slots)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for table in tables for name, each in table.items() if type(each) is MemberDescriptorType]
