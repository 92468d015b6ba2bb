"""Walks out from the job's variables, breadth first, and notes one way to each storage."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from lightning_memprof import _faults
from lightning_memprof._internals import containers
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import features, links
from lightning_memprof._tensors.holders.deadline import Deadline
from lightning_memprof._tensors.holders.trail import Root, Trail
from lightning_memprof._tensors.owners import Model
from lightning_memprof._vocabulary import HolderKind

_MAX_DEPTH = 24
_MAX_OBJECTS_A_PASS = 30_000
_MAX_GRAPH_NODES = 20_000
_MAX_PATH = 300
# A dataset's container of this many Python objects is worth naming if the workers grow.
_MANY_OBJECTS = 50_000
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)
_A_COPY_ON_PURPOSE = re.compile(
    r"(?<![A-Za-z])(?i:ema|swa)(?![a-z])|[a-z](EMA|Ema|SWA)(?![a-z])|(?i:averag|shadow|teacher)"
)


class Walk:
    def __init__(self, roots: Iterable[Root]) -> None:
        """`roots` are all that `visit` will be given, so that none is reached by way of another."""
        self.trails: dict[Trail, int] = {}
        # By address: the size on the CPU, and the number of the trail.
        self.storages: dict[int, tuple[int | None, int]] = {}
        self.objects: list[tuple[int, int]] = []
        # The objects stay referred to while the walk lasts, so that no id is reused.
        self._seen = {id(root.value): root.value for root in roots}
        self._own_modules: set[int] = set()
        self._numbered: list[Trail] = []
        self._counts: Counter[int] = Counter()
        # The objects that were first reached outside any container. Each is visited once more if it
        # turns up in one, since `out` may also be `outputs[-1]`.
        self._singles: set[int] = set()
        self._graphs: list[tuple[Any, Trail]] = []
        self._hidden_nodes: Counter[Trail] = Counter()
        # For each trail through graphs, the number of the newest node that one of its tensors came from.
        self._newest_nodes: dict[Trail, int] = {}
        self.ran_out_of_time = False

    def visit_parameters(self, model: Model) -> None:
        """Unlike `visit` this has no limit, so that no parameter is put down to another holder."""
        for module in model.modules():
            self._own_modules.add(id(module))
            for _, tensor in containers.items(torch_internals.own_parameters(module)):
                if tensor is not None:
                    self.add_with_graph(tensor, Trail("model", "model", "model", "model"))

    def visit(self, roots: Iterable[Root], deadline: Deadline, *, variables: bool = False) -> None:
        """Each of `variables` is a root itself. Otherwise the attributes of the objects are."""
        queue: deque[tuple[Any, Trail, int]] = deque()
        for name, value, root_kind, kind in roots:
            is_root = variables and id(value) not in self._own_modules
            queue.append((value, Trail(kind, root_kind, name * is_root, name), 0))
        room = _MAX_OBJECTS_A_PASS
        while queue and self._has_time(deadline):
            value, trail, depth = queue.popleft()
            if issubclass(type(value), torch.Tensor):
                self.add_with_graph(value, trail)
                continue
            wanted = (depth == 0 and not variables) or self._is_new(value, trail)
            if wanted and room > 0 and depth < _MAX_DEPTH and not _is_ours(value):
                children = self._children(value, self._enter(value, trail, depth))
                room -= len(children)
                queue.extend((child, onward, depth + 1) for child, onward in children)

    def has_reached(self, value: object) -> bool:
        return id(value) in self._seen or id(value) in self._own_modules

    def _has_time(self, deadline: Deadline) -> bool:
        has_passed = deadline.has_passed()
        self.ran_out_of_time |= has_passed
        return not has_passed

    def _is_new(self, value: Any, trail: Trail) -> bool:
        key, in_series = id(value), links.ANY in trail.path
        if key not in self._seen:
            self._seen[key] = value
            if not in_series and trail.kind == "other" and not issubclass(type(value), torch.nn.Module):
                self._singles.add(key)
            return True
        if in_series and key in self._singles:
            self._singles.remove(key)
            return True
        return False

    def follow_graphs(self, deadline: Deadline) -> None:
        """Adds what autograd graphs have saved. Call it last: a variable is a better holder than a graph."""
        room = _MAX_GRAPH_NODES
        nodes = {}
        # Each graph gets its turn, however long the first is.
        queue, self._graphs = deque(self._graphs), []
        while queue and room > 0 and self._has_time(deadline):
            node, trail = queue.popleft()
            if id(node) in nodes:
                continue
            nodes[id(node)] = node
            room -= 1
            try:
                saved = torch_internals.saved_by(node)
                queue.extend(
                    (following, trail) for following, _ in node.next_functions if following is not None
                )
            except RuntimeError:
                continue
            if saved is None:
                self._hidden_nodes[trail] += 1
            for tensor in saved or ():
                self.add(tensor, trail)

    def largest_opaque_graph(self) -> int | None:
        """The trail to the graph with the most nodes that would not show what they saved."""
        return next((self._number(trail) for trail, _ in self._hidden_nodes.most_common(1)), None)

    def add(self, tensor: torch.Tensor, trail: Trail) -> None:
        with suppress(RuntimeError, TypeError, ValueError):
            for part in storages.dense_parts(tensor):
                address = storages.address(part)
                known = self.storages.get(address)
                if address and (known is None or self._takes_over(trail, known[1])):
                    size, shared = storages.on_the_cpu(part)
                    kind = "shared" if shared and trail.kind in ("other", "metric") else trail.kind
                    number = self._number(trail._replace(kind=kind))
                    self.storages[address] = size, number
                    self._counts[number] += 1

    def _takes_over(self, trail: Trail, number: int) -> bool:
        """Whether `trail` is a better holder for a storage than the one that has this `number`.

        A dataset is better than a variable. And if `out` and `outputs[-1]` are the same tensor, the
        holder is `outputs`, also where `out` is a parameter's gradient.
        """
        known = self._numbered[number]
        if trail.kind == "dataset":
            return known.kind in ("other", "shared")
        count = self._counts[self.trails.get(trail, -1)]
        if trail.kind not in ("other", "metric") or count < 2:
            return False
        if known.kind == "model":
            return known.path.endswith(".grad")
        return known.kind not in ("dataset", "buffer") and count > self._counts[number]

    def _number(self, trail: Trail) -> int:
        if trail not in self.trails:
            self.trails[trail] = len(self.trails)
            self._numbered.append(trail)
        return self.trails[trail]

    def add_with_graph(self, tensor: torch.Tensor, trail: Trail) -> None:
        trail = trail._replace(root=trail.root or trail.path)
        self.add(tensor, trail)
        # Asking a view that was changed in place for its graph can raise.
        with suppress(RuntimeError):
            if (node := torch_internals.graph_of(tensor)) is not None:
                trail = trail if trail.kind in ("bounded", "cycle") else trail._replace(kind="graph")
                self._graphs.append((node, trail))
                if (number := torch_internals.node_number(node)) is not None:
                    self._newest_nodes[trail] = max(number, self._newest_nodes.get(trail, 0))
            elif (gradient := torch_internals.gradient_of(tensor)) is not None:
                self.add(gradient, trail._replace(path=f"{trail.path}.grad"))

    def _enter(self, value: Any, trail: Trail, depth: int) -> Trail:
        """The trail to what lies behind `value`. A dataset, a metric or a bounded queue sets its kind."""
        if (feature := features.behind(value, trail)) != trail.feature:
            trail = trail._replace(feature=feature)
        kind, root, path = trail.kind, trail.root, trail.path
        of = type(value)
        metric = lightning_internals.is_metric(of)
        scaffolding = id(value) in self._own_modules or lightning_internals.is_part_of_the_trainer(of)
        if not root and depth > 0 and (metric or not scaffolding):
            root = path
        if kind != "model" and (features.copies_data(trail) or of is itertools.cycle):
            return trail._replace(kind="other", root=root)
        if kind == "dataset" and containers.length(value) >= _MANY_OBJECTS:
            self.objects.append(
                (self._number(trail._replace(kind="objects", root=root)), containers.length(value))
            )
        if kind in ("model", "dataset"):
            return trail._replace(kind=kind, root=root)
        if issubclass(of, _DATA):
            kind = "dataset"
        elif metric:
            kind = "metric"
        elif _has_a_bound(value):
            kind = "bounded"
        elif kind == "bounded" and containers.length(value) > links.SHORT:
            kind = "other"
        elif kind == "other" and root and issubclass(of, torch.nn.Module) and _is_a_copy_on_purpose(value):
            kind = "deliberate"
        return trail._replace(kind=kind, root=root)

    def _children(self, value: Any, trail: Trail) -> list[tuple[Any, Trail]]:
        if (arguments := features.arguments(value, trail)) is not None:
            return arguments
        try:
            found = [(suffix, child) for suffix, child in links.links(value) if links.may_hold(child)]
        except Exception as error:
            # An object of a class that is written in C can refuse anything.
            _faults.raise_if_the_jobs_own(error)
            return []
        onward = {suffix: _extended(trail, suffix) for suffix, _ in found}
        if trail.kind == "other" and not trail.root and issubclass(type(value), torch.nn.Module):
            # A tensor that is an attribute of one of the model's modules is the model's own table.
            buffers = torch_internals.own_buffers(value)
            for suffix, child in found:
                if issubclass(type(child), torch.Tensor):
                    kind: HolderKind = "buffer" if suffix[1:] in buffers else "deliberate"
                    onward[suffix] = onward[suffix]._replace(kind=kind)
        return [(child, onward[suffix]) for suffix, child in found]

    def described(self) -> list[tuple[Trail, int | None]]:
        """The trails in the order of their numbers, each with its newest node, as the recorder takes them."""
        return [
            (_finished(trail, self._counts[number]), self._newest_nodes.get(trail))
            for trail, number in self.trails.items()
        ]


def _finished(trail: Trail, storages_reached: int) -> Trail:
    on_purpose = trail.kind == "other" and _A_COPY_ON_PURPOSE.search(trail.path)
    # In `hooks[*].<closure>.x`, many storages come from many closures, and clearing an `x` would not help.
    before, _, after = trail.path.rpartition(f">.{trail.closure_variable}")
    is_one_of_many = storages_reached > 1 and links.ANY in before and links.ANY not in after
    return trail._replace(
        kind="deliberate" if on_purpose else trail.kind,
        root=_text(trail.root),
        path=_text(trail.path),
        closure_variable=None if is_one_of_many else trail.closure_variable,
        argument=trail.argument and _text(trail.argument),
    )


def _extended(trail: Trail, suffix: str) -> Trail:
    # The link to a closure's or a frame's variable is ".<closure>.name" or ".<function>.name".
    captured = suffix.partition(">.")[2] if suffix.startswith(".<") else ""
    return trail._replace(
        path=(trail.path + suffix)[:_MAX_PATH], closure_variable=captured or trail.closure_variable
    )


def _is_ours(value: Any) -> bool:
    return python_internals.package_of(type(value)) == "lightning_memprof"


def _has_a_bound(value: Any) -> bool:
    if (most := links.max_length(value)) is None:
        return False
    return type(value) is links.CACHE or all(_fit(most, item) for item in containers.last_elements(value, 1))


def _fit(count: int, item: Any) -> bool:
    """Whether that many such items would fit on their device."""
    tensors = [tensor for _, tensor in storages.tensors_in(item, "", objects=True)]
    if not tensors:
        return True
    if tensors[0].is_cuda:
        room: int = torch.cuda.get_device_properties(tensors[0].device).total_memory
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return count * sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= room


def _is_a_copy_on_purpose(module: torch.nn.Module) -> bool:
    name = type.__getattribute__(type(module), "__name__")
    return storages.attributes(module).get("training") is False or bool(_A_COPY_ON_PURPOSE.search(name))


def _text(path: str) -> str:
    return path.encode(errors="replace").decode()
