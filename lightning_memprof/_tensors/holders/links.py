"""What one Python object refers to, each with the text that leads there. No user code runs."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import itertools
import sys
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, pairwise
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

import torch

from lightning_memprof._internals import containers
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages

ANY = "[*]"
CLOSURE = ".<closure>."
IN_CACHE = ".<cache>"
CACHE = type(functools.cache(len))
TEE: type = type(itertools.tee(())[0])
# A container that is no longer than this is a record, whose keys have a meaning.
SHORT = 16
# Of a longer container, this many items are taken from each end.
_ENDS = 1024
# A cache can only be read whole, which takes too long for one with more entries than this.
MAX_CACHE_ENTRIES = 200_000
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)))
_EMPTIABLE = frozenset(map(id, (dict, OrderedDict, list, tuple, set)))
# Iterators, views, queues and their like from these modules show what they refer to only to the collector.
_OPAQUE_MODULES = ("builtins", "itertools", "collections", "_collections", "_queue", "_thread")
_FRAME_ATTRIBUTES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
# What a class can keep data in. A method does so in its defaults, its closure or its cache.
_CLASS_MEMBERS = frozenset(
    map(id, (*containers.KINDS, torch.Tensor, CACHE, FunctionType, staticmethod, classmethod))
)

Links = Iterable[tuple[str, Any]]


def may_hold(value: Any) -> bool:
    kind = type(value)
    return id(kind) not in _ATOMS and not (id(kind) in _EMPTIABLE and not value)


def links(value: Any) -> Links:
    kind = type(value)
    if issubclass(kind, dict):
        return _of_dict(value)
    if issubclass(kind, tuple) and containers.length(value) <= SHORT:
        return [(f"[{index}]", item) for index, item in enumerate(tuple.__iter__(value))]
    if issubclass(kind, containers.KINDS):
        return _of_collection(value)
    if issubclass(kind, torch.nn.Module):
        return _named(torch_internals.module_members(storages.attributes(value)))
    if issubclass(kind, UserDict | UserList):
        return [("", storages.attributes(value).get("data"))]
    if issubclass(kind, type):
        members = type.__getattribute__(value, "__dict__").copy().items()
        kept = {name: item for name, item in members if id(type(item)) in _CLASS_MEMBERS}
        # The interpreter's own lead on to all of `typing`.
        return [link for link in _named(kept) if not link[0].endswith("__")]
    if issubclass(kind, ModuleType):
        return ()
    if issubclass(kind, array_class()):
        # What `tensor.numpy()` gives keeps the tensor.
        return [("", array_member(value, "base"))]
    return chain(_of_runtime(value), _named(storages.attributes(value)))


def max_length(value: Any) -> int | None:
    """The length at which a queue or a cache begins to drop old items."""
    most: int | None = None
    if issubclass(type(value), deque):
        most = vars(deque)["maxlen"].__get__(value)
    elif type(value) is CACHE:
        most = value.cache_info().maxsize
    return most


def array_class() -> type | tuple[()]:
    """NumPy's array, or nothing if it has not been imported."""
    return getattr(sys.modules.get("numpy"), "ndarray", ())


def array_member(array: Any, name: str) -> Any:
    """Past any property of a subclass."""
    return vars(array_class())[name].__get__(array)


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's local variables."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or (sys.version_info < (3, 13) and _calls_locals(code)):
        return {}
    # A debugger would fill the frame's copy again, and that would outlive the variables.
    if sys.version_info < (3, 13) and frame.f_trace is not None:
        return {}
    scope = frame.f_locals
    found = dict(scope)
    if sys.version_info < (3, 13):
        # It is a copy that the frame keeps, and would keep tensors alive after their `del`.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            scope.pop(name, None)
    return found


def _calls_locals(code: CodeType) -> bool:
    """Reading `f_locals` would then change the dictionary that the function got."""
    names = {"locals", "vars"}.intersection(code.co_names)
    return bool(names) and any(
        load.opname == "LOAD_GLOBAL" and load.argval in names and "CALL" in call.opname and call.arg == 0
        for load, call in pairwise(dis.get_instructions(code))
    )


def _named(members: dict[str, Any]) -> Links:
    """Public names come first, since the first way to an object names it."""
    found = [(f".{name}", item) for name, item in members.items() if type(name) is str]
    return sorted(found, key=lambda link: link[0].startswith("._"))


def _of_dict(value: Any) -> Links:
    items = containers.items(value, _ENDS)
    if len(items) > SHORT:
        items += containers.last_items(value, _rest(value))
        return [(ANY, part) for key, item in items for part in (item, key)]
    return [
        link
        for key, item in items
        # A key with a digit in it is most likely one of a series.
        for link in (
            [(f'["{key}"]', item)]
            if type(key) is str and not any(map(str.isdigit, key))
            else [(ANY, item), (ANY, key)]
        )
    ]


def _of_collection(value: Any) -> Links:
    items = containers.elements(value, _ENDS) + containers.last_elements(value, _rest(value))
    return [(ANY, item) for item in items]


def _rest(container: Any) -> int:
    """How many items to take from the far end."""
    return min(max(containers.length(container) - _ENDS, 0), _ENDS)


def _of_runtime(value: Any) -> Links:
    """The references that the interpreter keeps outside any `__dict__`."""
    kind = type(value)
    if kind is FunctionType:
        found = [(".__defaults__", value.__defaults__), (".__kwdefaults__", value.__kwdefaults__)]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                found.append((CLOSURE + name, cell.cell_contents))
        return found
    if kind is MethodType:
        return [(".__self__", value.__self__)]
    if kind is functools.partial:
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if kind is CACHE and value.cache_info().currsize <= MAX_CACHE_ENTRIES:
        return [(IN_CACHE + ANY, item) for item in gc.get_referents(value)[: 2 * _ENDS]]
    if type(kind) is type and kind in _FRAME_ATTRIBUTES:
        return [("", getattr(value, _FRAME_ATTRIBUTES[kind]))]
    if kind is itertools.cycle:
        source = [("", each) for each in _referents(value) if type(each) is not list]
        saved = (each for each in _referents(value) if type(each) is list)
        return source + [(".<cycle>" + ANY, item) for items in saved for _, item in _of_collection(items)]
    if kind is TEE:
        return [(".<tee>" + ANY, item) for item in _unread_by(value)]
    if issubclass(kind, BaseException):
        names = ("__traceback__", "__context__", "args")
        return [(f".{name}", vars(BaseException)[name].__get__(value)) for name in names]
    if kind is TracebackType:
        frames: list[tuple[str, Any]] = []
        while value is not None and len(frames) < _ENDS:
            frames.append(("", value.tb_frame))
            value = value.tb_next
        return frames
    if kind is FrameType:
        return [(f".<{value.f_code.co_name}>.{name}", item) for name, item in variables(value).items()]
    if kind is not CACHE and vars(type)["__module__"].__get__(kind) in _OPAQUE_MODULES:
        return [("", each) for each in _referents(value)]
    return ()


def _referents(value: Any) -> list[Any]:
    return [each for each in gc.get_referents(value)[: 2 * _ENDS] if not issubclass(type(each), type)]


def _unread_by(tee: Any) -> list[Any]:
    """The oldest items in a tee's buffer, which is a chain of short chunks."""
    chunks = _referents(tee)
    items: list[Any] = []
    while chunks and len(items) < 2 * _ENDS:
        chunk = chunks.pop()
        for each in _referents(chunk):
            (chunks if type(each) is type(chunk) else items).append(each)
    return items
