"""Says what the objects of each class weigh, for the census in rust/bindings/src/census.rs.

Only code that is written in C is called, so none of the job's runs.
"""

from __future__ import annotations

import enum
import gc
import heapq
import io
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch

from lightning_memprof._internals import containers
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import links, pages
from lightning_memprof._tensors.holders.deadline import Deadline

# The processor time for each stage of a pass: the objects that have names, and then the long containers.
_STAGE_S = 0.25
# What the collector keeps in front of each object, and what an instance has for its attributes besides.
_GC_HEADER_BYTES, _INSTANCE_HEADER_BYTES = 16, 80
# A tensor's C++ objects and its smallest block, going by a list of a million scalars.
_TENSOR_BYTES = 450
_HAS_GC, _IS_HEAP_TYPE = 1 << 14, 1 << 9
# Their classes that are written in C are small values, or are weighed here.
_TRANSPARENT = frozenset((*sys.stdlib_module_names, "numpy", "pandas", "torch", "")) - {
    *("_io", "mmap", "_ctypes", "sqlite3", "zlib", "_bz2", "_lzma", "_ssl")
}
# How many nodes are followed of one tensor's graph, and in one census.
_NODES_A_GRAPH, _MAX_NODES = 1500, 20_000
_MAX_VIEW_DEPTH = 4
_FUNCTIONS = (
    FunctionType,
    staticmethod,
    classmethod,
    types.BuiltinFunctionType,
    ModuleSpec,
    SourceFileLoader,
)
_INERT = (
    *(ModuleType, CodeType, property, weakref.ref, enum.Enum, bool),
    *(MethodDescriptorType, WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)


class Weight(NamedTuple):
    # Bytes of private host memory that torch's allocator has not reported, and those that it has.
    host: float = 0
    tensors: float = 0
    # Bytes on a GPU, from an allocator other than torch's.
    device: float = 0
    # Objects of native libraries, which may own any amount of memory.
    natives: float = 0
    # Nodes of autograd graphs.
    nodes: float = 0


Inspection = tuple[Weight, list[Any]]


class Scale(NamedTuple):
    size_of: Callable[[Any], int] | None
    header_bytes: int
    is_native: bool = False
    # Set for the built-in containers.
    length_of: Callable[[Any], int] | None = None
    # Gives a further weight, and the references to follow in place of those that the collector knows.
    inspect: Callable[[Any], Inspection] | None = None


class Scales:
    def __init__(
        self,
        block_bytes: Callable[[int], int | None],
        *,
        exclusive: bool = False,
        on_any_device: bool = False,
    ) -> None:
        """`block_bytes` gives the size of the tap's block at an address. With `exclusive`, the pages that
        another process has too are left out. Only tensors on the CPU count, unless `on_any_device`."""
        self._deadline = Deadline(_STAGE_S)
        self._block_bytes = block_bytes
        self._exclusive = exclusive
        self._on_any_device = on_any_device
        self._storages: set[int] = set()
        self._nodes: dict[int, Any] = {}

    def restart_clock(self) -> None:
        self._deadline = Deadline(_STAGE_S)

    def is_late(self) -> bool:
        return self._deadline.has_passed()

    sample = staticmethod(containers.sample)

    def of(self, kind: type, in_libraries: bool) -> Scale | None:
        """None for what is not to be looked into."""
        # The libraries' functions are too many, and seldom hold data.
        if in_libraries and issubclass(kind, _FUNCTIONS):
            return None
        if issubclass(kind, _INERT) or python_internals.package_of(kind) == "lightning_memprof":
            return None
        if issubclass(kind, type):
            return Scale(None, 0, inspect=_class)
        bases = type.__getattribute__(kind, "__mro__")
        sizers = (_members(base).get("__sizeof__") for base in bases)
        size_of = next(sizer for sizer in sizers if type(sizer) is MethodDescriptorType)
        flags = type.__getattribute__(kind, "__flags__")
        header = (
            0
            if not flags & _HAS_GC
            else _INSTANCE_HEADER_BYTES
            if flags & _IS_HEAP_TYPE
            else _GC_HEADER_BYTES
        )
        if issubclass(kind, containers.KINDS):
            length_of = next(base for base in containers.KINDS if issubclass(kind, base)).__len__
            return Scale(size_of, header, length_of=length_of)
        if issubclass(kind, torch.Tensor):
            return Scale(size_of, header + _TENSOR_BYTES, inspect=self._tensor)
        if issubclass(kind, links.array_class()):
            return Scale(None, 0, inspect=self._array)
        if issubclass(kind, io.StringIO):
            return Scale(size_of, header, inspect=_text_buffer)
        if kind is links.CACHE:
            return Scale(size_of, header, inspect=_cache)
        if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
            return Scale(size_of, header, inspect=_cupy_array)
        return Scale(size_of, header, any(map(_is_native, bases)))

    def _array(self, array: Any) -> Inspection:
        weight = self._behind_array(array, 0)
        has_objects = links.array_member(array, "dtype").kind == "O"
        size = links.array_member(array, "size")
        # A longer one would take too long to copy.
        if has_objects and size <= links.MAX_CACHE_ENTRIES:
            return weight, [list(links.array_member(array, "flat"))]
        return weight, []

    def _behind_array(self, array: Any, depth: int) -> Weight:
        """The views of one buffer each get an equal part of it."""
        own = vars(links.array_class())["__sizeof__"](array)
        if (base := links.array_member(array, "base")) is None:
            size = links.array_member(array, "nbytes")
            address = (
                links.array_member(array, "__array_interface__")["data"][0] if pages.is_large(size) else 0
            )
            return Weight(host=own - size + pages.resident_bytes(address, size, exclusive=self._exclusive))
        alone = object()
        views = max(sys.getrefcount(base) - sys.getrefcount(alone), 1)
        if issubclass(type(base), torch.Tensor):
            whole, views = self._tensor(base)[0], 1
            own += _TENSOR_BYTES
        elif issubclass(type(base), links.array_class()) and depth < _MAX_VIEW_DEPTH:
            whole = self._behind_array(base, depth + 1)
        elif type(base) in (bytes, bytearray):
            whole = Weight(host=len(base))
        else:
            whole = Weight(natives=1)
        part = Weight(*(figure / views for figure in whole))
        return part._replace(host=part.host + own)

    def _tensor(self, tensor: torch.Tensor) -> Inspection:
        host = tensors = nodes = 0
        with suppress(RuntimeError, TypeError, ValueError):
            for part in storages.dense_parts(tensor):
                address = storages.address(part) if part.is_cpu or self._on_any_device else 0
                if not address or address in self._storages:
                    continue
                self._storages.add(address)
                if (size := self._block_bytes(address)) is not None:
                    tensors += 0 if issubclass(type(tensor), torch.nn.Parameter) else size
                    continue
                size, is_shared = storages.on_the_cpu(part)
                if size and not is_shared:
                    is_pinned = torch.cuda.is_initialized() and part.is_pinned()
                    host += (
                        size if is_pinned else pages.resident_bytes(address, size, exclusive=self._exclusive)
                    )
            nodes = self._nodes_behind(torch_internals.graph_of(tensor))
        return Weight(host=host, tensors=tensors, nodes=nodes), []

    def _nodes_behind(self, top: Any) -> int:
        """How many nodes were made from the oldest of a graph to its newest.

        A sum of losses has a graph too long to follow. The oldest nodes are taken first, which runs down its
        spine, and if that has no end in reach it is taken to go back to the first node of all.
        """
        if top is None or id(top) in self._nodes or len(self._nodes) >= _MAX_NODES:
            return 0
        newest = oldest = torch_internals.node_number(top) or 0
        waiting, self._nodes[id(top)], is_descending = [(newest, id(top))], top, False
        for _ in range(_NODES_A_GRAPH):
            if not waiting:
                return newest - oldest + 1
            number, key = heapq.heappop(waiting)
            is_descending, oldest = number < oldest, min(number, oldest)
            for node, _ in self._nodes[key].next_functions:
                if node is not None and id(node) not in self._nodes:
                    self._nodes[id(node)] = node
                    if (following := torch_internals.node_number(node)) is not None:
                        heapq.heappush(waiting, (following, id(node)))
        return newest if is_descending else newest - oldest + 1


def _members(kind: type) -> Any:
    return type.__getattribute__(kind, "__dict__")


def _is_native(kind: type) -> bool:
    """Whether the class is written in C, by a library that may keep memory behind its objects."""
    members = _members(kind)
    is_static = not type.__getattribute__(kind, "__flags__") & _IS_HEAP_TYPE
    is_in_c = (
        type(members.get("__new__")) is type(len) or type(members.get("__init__")) is WrapperDescriptorType
    )
    module = type.__dict__["__module__"].__get__(kind) if is_static else members.get("__module__")
    package = module.partition(".")[0] if type(module) is str else ""
    # A class in C that names no module, as Pillow's image does, claims to be built in.
    is_stray = (
        package == "builtins"
        and type.__getattribute__(kind, "__name__")[:1].isupper()
        and not _is_pythons(kind)
    )
    return (is_static or is_in_c) and (package not in _TRANSPARENT or is_stray)


def _is_pythons(kind: type) -> bool:
    return issubclass(kind, BaseException) or kind.__name__ in ("NoneType", "NotImplementedType", "PyCapsule")


def _class(kind: type) -> Inspection:
    return Weight(), list(_members(kind).values())


def _cache(cache: Any) -> Inspection:
    """Its entries are given as one list, to be sampled."""
    is_short = cache.cache_info().currsize <= links.MAX_CACHE_ENTRIES
    referents = gc.get_referents(cache) if is_short else []
    tables = [each for each in referents if type(each) is dict]
    entries = [each for each in referents if type(each) is not dict and not callable(each)]
    return Weight(natives=0 if is_short else cache.cache_info().currsize), [*tables, entries]


def _text_buffer(buffer: io.StringIO) -> Inspection:
    """It does not give its size, which is at least one byte for each character up to its position."""
    with suppress(ValueError):
        return Weight(host=io.StringIO.tell(buffer)), []
    return Weight(), []


def _cupy_array(array: Any) -> Inspection:
    return Weight(device=sys.modules["cupy"].ndarray.nbytes.__get__(array)), []
