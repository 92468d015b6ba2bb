"""Prints the tensors that hold memory now."""

from __future__ import annotations

import gc
import linecache
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._text import printable
from lightning_memprof.memlab import _inventory, _names, _targets
from lightning_memprof.memlab._inventory import Inventory
from lightning_memprof.memlab.utils import readable_size

_RULE = "-" * 79
_HOW_TO_ITEMISE = (
    "To list it by line, report while a recording is on: in a Trainer that has\n"
    "MemProfCallback, in lightning_memprof.record(), or under `lightning-memprof run`."
)


class MemReporter:
    """Lists every live tensor. It keeps nothing alive, not even the model.

    Args:
        model: Gives its parameters, their gradients and its buffers their names.
        pre_collect: Runs the garbage collector before each report, so that garbage is not listed.
    """

    def __init__(self, model: torch.nn.Module | None = None, pre_collect: bool = False) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
        self.pre_collect = pre_collect
        self._model = None if model is None else weakref.ref(model)
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._numbers = _names.Numbers()

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Names the optimizer's state in later reports, including state that it has not made yet."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
        self._optimizers.append(weakref.ref(lightning_internals.unwrapped_optimizer(optimizer)))

    def report(self, verbose: bool = False, device: _targets.Target | None = None) -> None:
        """Prints the table.

        Args:
            verbose: Shows which tensor's storage a tensor shares, and the other names of a tied one.
            device: The one device to list. By default, all.
        """
        inventories = self._take(None if device is None else _targets.now(_targets.parse(device)))
        lines = [_row("Element type", "Size", "Used MEM")]
        for inventory in inventories:
            lines += [_RULE, *_tensors(inventory, verbose), *_account(inventory), *_origins(inventory), _RULE]
        print("\n".join(lines))

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as in a spawned rank or an averaged model, follows the copies of what this one names."""
        return MemReporter, (None, self.pre_collect), self._holders()

    def __setstate__(self, holders: tuple[torch.nn.Module | None, list[torch.optim.Optimizer]]) -> None:
        model, optimizers = holders
        self._model = None if model is None else weakref.ref(model)
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]

    def _holders(self) -> tuple[torch.nn.Module | None, list[torch.optim.Optimizer]]:
        optimizers = [each for reference in self._optimizers if (each := reference()) is not None]
        return None if self._model is None else self._model(), optimizers

    def _take(self, device: torch.device | None) -> list[Inventory]:
        if self.pre_collect:
            gc.collect()
        with torch_internals.without_torch_function():
            return _inventory.take(_names.name_all(*self._holders(), self._numbers), device)


def _row(name: str, middle: str, size: str) -> str:
    """A long name pushes into the next column's padding before it pushes the columns along."""
    name = printable(name)
    return f"{name} {middle:>{max(59 - len(name), 0)}} {size:>9}"


def _tensors(inventory: Inventory, verbose: bool) -> Iterator[str]:
    yield f"Storage on {inventory.device}"
    for entry in inventory.entries:
        shape = "nested" if entry.shape is None else str(entry.shape or (1,))
        shared = f"(->{entry.shares_with})" if verbose and entry.shares_with else ""
        yield _row(entry.name + shared, shape, readable_size(entry.size))
        for alias in entry.aliases if verbose else ():
            yield _row(f"{alias}(->{entry.shares_with or entry.name})", shape, readable_size(0))
    yield _RULE
    elements = sum(entry.elements for entry in inventory.entries)
    yield f"Total Tensors: {elements} \tUsed Memory: {readable_size(inventory.used)}"


def _account(inventory: Inventory) -> Iterator[str]:
    """Takes the tensors' total to the allocator's."""
    if inventory.foreign:
        outside = (
            "the recording does not follow" if inventory.device == _targets.CPU else "torch did not allocate"
        )
        yield f"Of that, memory that {outside}: {readable_size(inventory.foreign)}"
    if inventory.unlisted < 0:
        yield f"Of that, memory that torch did not allocate: at least {readable_size(-inventory.unlisted)}"
    elif inventory.unlisted:
        yield f"Saved by autograd or held inside torch, and not listed: {readable_size(inventory.unlisted)}"
    if inventory.allocated is not None:
        yield f"The allocated memory on {inventory.device}: {readable_size(inventory.allocated)}"
    elif inventory.device == _targets.CPU:
        yield "Memory that only autograd holds is not counted."
    if inventory.origins is None and (inventory.unlisted > 0 or inventory.device == _targets.CPU):
        obstacle = None if inventory.device == _targets.CPU else _targets.backend_obstacle()
        yield _HOW_TO_ITEMISE if obstacle is None else f"It cannot be listed by line: {obstacle}."


def _origins(inventory: Inventory) -> Iterator[str]:
    origins = list(inventory.origins or ())
    if inventory.origins is not None and inventory.unexplained:
        origins.append(_inventory.Origin(None, None, "unexplained", "", inventory.unexplained, 0))
    if origins:
        yield _RULE
        yield "Memory with no name, such as what autograd saved, by the line that allocated it"
        yield f"{'Used MEM':>9} {'Not listed':>10}  {'Category':<16}  Line"
    for origin in origins:
        sizes = f"{readable_size(origin.size):>9} {readable_size(origin.size - origin.listed):>10}"
        yield f"{sizes}  {origin.category:<16}  {printable(_place(origin))}"


def _place(origin: _inventory.Origin) -> str:
    if origin.file is None or origin.line is None:
        return f"[{origin.label}]"
    file, source = origin.file, linecache.getline(origin.file, origin.line).strip()
    # The working directory may have been deleted.
    with suppress(OSError):
        file = file.removeprefix(f"{Path.cwd()}/")
    return f"{file}:{origin.line}  {source}".rstrip()
