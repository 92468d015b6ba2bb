"""Weighs what the job's variables and the libraries' globals hold, and names the heavy parts.

The result refers to none of the job's objects. A part is found again by the steps that lead to it.
"""

from __future__ import annotations

import gc
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from lightning_memprof import _faults, _native
from lightning_memprof._internals import containers
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import heap
from lightning_memprof._tensors.holders import links
from lightning_memprof._tensors.holders.scales import Scales, Weight
from lightning_memprof._tensors.holders.trail import Root

# Most of the libraries' objects are the compiler's tables, which hold none of the job's data.
_NOT_SEARCHED = (
    "lightning_memprof",
    "torch._",
    "torch.fx",
    "torch.ao",
    "torchgen",
    "triton",
    "sympy",
    "mpmath",
)
_FRAMEWORKS = ("torch", "torchvision", "torchmetrics", "lightning", "pytorch_lightning", "transformers")
_MAX_DEPTH = 12
# How their objects are built is of no use to the job's owner, so a path ends at one.
_VALUE_PACKAGES = ("numpy", "pandas", "polars", "pyarrow", "PIL", "scipy")
# A part that reaches none of these is not named.
NOTABLE = Weight(host=128 << 10, tensors=math.inf, device=128 << 10, natives=2, nodes=16)
# Garbage that piles up was made lately, so only this many objects of each generation are looked at.
_NEWEST_OBJECTS = 60_000

# A weight, and a length if the object is a container.
Size = tuple[Weight, int | None]


@dataclass
class Part:
    """The objects at one path. There are several where it runs through a short list."""

    # The root's name, and then each link.
    steps: tuple[str, ...]
    in_dataset: bool
    in_library: bool
    weight: Weight = field(default_factory=Weight)
    length: int | None = None
    max_length: int | None = None
    # What its arrays and tensors would take once all of them had been written to.
    buffer_bytes: int = 0
    is_cache: bool = False
    # The id of its first object.
    key: int = 0
    children: dict[str, Part] = field(default_factory=dict)

    @property
    def path(self) -> str:
        path = (
            "".join(self.steps)
            + (links.IN_CACHE if self.is_cache else "")
            + ("" if self.length is None else links.ANY)
        )
        return path.encode(errors="replace").decode()

    def descendants(self) -> Iterator[Part]:
        yield self
        for child in self.children.values():
            yield from child.descendants()


@dataclass
class Census:
    roots: list[Part] = field(default_factory=list)
    # The sizes of all notable objects, by id.
    sizes: dict[int, Size] = field(default_factory=dict)
    has_libraries: bool = False
    is_complete: bool = True


@contextmanager
def undisturbed() -> Iterator[None]:
    """A search's own objects would set off a collection, which hides a cycle."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch_internals.without_torch_function():
            yield
    finally:
        if collecting:
            gc.enable()


def take(
    roots: Sequence[Root],
    scales: Scales,
    notable: Weight,
    in_libraries: Callable[[int, Weight], bool] | None = None,
) -> Census:
    """`in_libraries` says, by a module's id and weight, whether its parts are worth naming. Without it the
    libraries are left out."""
    modules = _modules()
    native = _native.Census([*(root.value for root in roots), *modules.values(), sys.modules])
    census = Census(has_libraries=in_libraries is not None)
    # Several variables may be one object. The first names it.
    distinct = list(
        {id(root.value): root for root in reversed(roots) if links.may_hold(root.value)}.values()
    )[::-1]
    with undisturbed():
        for group, is_library in ((distinct, False), (_module_roots(modules), True))[
            : 1 + census.has_libraries
        ]:
            branches, is_complete = native.weigh([root.value for root in group], scales, is_library, notable)
            census.is_complete &= is_complete
            tree = _Tree(branches)
            census.sizes.update(
                {id(value): (Weight(*weight), length(value)) for *_, value, weight in branches}
            )
            for number in tree.children[None]:
                root, (value, weight) = group[number], tree.nodes[number]
                if not is_library or (in_libraries is not None and in_libraries(id(value), weight)):
                    in_dataset = root.kind == "dataset" and root.root_kind == "loader"
                    census.roots.append(part := Part((root.name,), in_dataset, is_library))
                    tree.name(number, part)
    return census


def weigh_garbage(scales: Scales) -> tuple[Weight, bool]:
    """What waits for Python's collector, and whether that is much of all that was looked at."""
    with undisturbed():
        generations = heap.GENERATIONS if heap.is_small() else heap.young_generations()
        garbage = _native.unreachable_objects(generations, _NEWEST_OBJECTS)
        # A list of them would be sampled, and what one of them leads to would count for each.
        roots = [{"__name__": None, **{str(index): each for index, each in enumerate(garbage)}}]
        native = _native.Census([*_modules().values(), sys.modules])
        branches, _ = native.weigh(roots, scales, False, NOTABLE)
    return Weight(*branches[0][3]) if branches else Weight(), len(garbage) * 3 >= _NEWEST_OBJECTS


def objects_at(part: Part, roots: Sequence[Root]) -> list[Any]:
    """What is at the part's path now."""
    name, *steps = part.steps
    found = [
        root.value for root in (_module_roots(_modules()) if part.in_library else roots) if root.name == name
    ]
    for depth, step in enumerate(steps):
        is_module = part.in_library and depth == 0
        found = [child for value in found for link, child in _links(value, is_module) if link == step]
    return list({id(value): value for value in found}.values())


def length(value: Any) -> int | None:
    if type(value) is links.CACHE:
        return int(value.cache_info().currsize)
    return containers.length(value) if issubclass(type(value), containers.KINDS) else None


def _buffer_bytes(value: Any) -> int:
    if issubclass(type(value), links.array_class()):
        return int(links.array_member(value, "nbytes"))
    is_tensor = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return int(value.numel() * value.element_size()) if is_tensor else 0


def _modules() -> dict[str, dict[str, Any]]:
    """The globals of each, by its name. A lazy module would load if it were asked for them."""
    found = (each for each in containers.items(sys.modules) if issubclass(type(each[1]), ModuleType))
    return {name: vars(ModuleType)["__dict__"].__get__(module) for name, module in found if type(name) is str}


def _module_roots(modules: dict[str, dict[str, Any]]) -> list[Root]:
    """The public ones come first, since the first way to an object names it. The frameworks come after
    the other libraries, since they are large and a census may run out of time."""
    searched = (name for name in modules if not name.startswith(_NOT_SEARCHED))
    names = sorted(searched, key=lambda name: (name.partition(".")[0] in _FRAMEWORKS, _is_private(name)))
    return [Root(name, modules[name], "variable") for name in names]


def _is_private(name: str) -> bool:
    return name.startswith("_") or "._" in name


def _home(value: Any, link: str) -> str | None:
    """The module that defines a class, which names it better than one that has imported it."""
    name = vars(type)["__dict__"].__get__(value).get("__module__") if issubclass(type(value), type) else None
    if (
        type(name) is not str
        or name.startswith(_NOT_SEARCHED)
        or type(sys.modules.get(name)) is not ModuleType
    ):
        return None
    return name if vars(sys.modules[name]).get(link[1:]) is value else None


def _links(value: Any, is_module: bool) -> links.Links:
    kind = type(value)
    if is_module or issubclass(kind, type):
        table = value if is_module else type.__getattribute__(value, "__dict__").copy()
        return [(f".{name}", member) for name, member in containers.items(table)]
    if python_internals.package_of(kind) in _VALUE_PACKAGES or kind is links.CACHE:
        return []
    try:
        return list(links.links(value))
    except Exception as error:
        # An object of a class that is written in C can refuse anything.
        _faults.raise_if_the_jobs_own(error)
        return []


class _Tree:
    """The notable objects of one pass, by their numbers."""

    def __init__(self, branches: Sequence[tuple[int, int | None, Any, Sequence[float]]]) -> None:
        self.nodes = {number: (value, Weight(*weight)) for number, _, value, weight in branches}
        self.children: dict[int | None, list[int]] = defaultdict(list)
        for number, parent, *_ in branches:
            self.children[parent].append(number)

    def name(self, number: int, part: Part) -> None:
        """Adds an object to `part`, and what is under it to the part's children."""
        value, weight = self.nodes[number]
        is_module = part.in_library and len(part.steps) == 1
        part.weight = Weight(*map(sum, zip(part.weight, weight, strict=True)))
        part.key, part.is_cache = part.key or id(value), type(value) is links.CACHE
        part.buffer_bytes += _buffer_bytes(value)
        if not is_module and (count := length(value)) is not None:
            part.length, part.max_length = (part.length or 0) + count, links.max_length(value)
        waiting = list(self.children[number])
        if not waiting or len(part.steps) > _MAX_DEPTH:
            return
        names = {id(child): link for link, child in reversed(list(_links(value, is_module)))}
        for child in waiting:
            link = names.get(id(self.nodes[child][0]))
            if link is None:
                # It has no name of its own, as an object's `__dict__` has none.
                waiting += self.children[child]
            elif link == links.ANY or link != part.steps[-1]:
                # A link that repeats is a chain of objects, whose head is the holder.
                above = (_home(self.nodes[child][0], link) or part.steps[0],) if is_module else part.steps
                below = Part((*above, link), part.in_dataset, part.in_library)
                self.name(child, part.children.setdefault(link, below))
