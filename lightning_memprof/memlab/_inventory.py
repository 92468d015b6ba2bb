"""Lists a process's tensors with the bytes that each accounts for. The lists hold no tensor."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_memprof._core import recorder
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof.memlab import _scan, _targets


class Named(NamedTuple):
    part: _scan.Part
    name: str
    # The other names of a tied parameter.
    aliases: tuple[str, ...]
    # Whether its name is only a number.
    numbered: bool


class Entry(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    shape: tuple[int, ...] | None
    elements: int
    size: int
    # The earlier entry that has the bytes of this one's storage.
    shares_with: str | None


class Origin(NamedTuple):
    """The blocks from one line or label that have no name.

    A tensor that autograd saved keeps its Python object if it ever had one, and is then a numbered entry.
    """

    file: str | None
    line: int | None
    label: str | None
    category: str
    size: int
    listed: int


@dataclass
class Inventory:
    device: torch.device
    entries: list[Entry] = field(default_factory=list)
    # None unless a recording follows the device.
    origins: list[Origin] | None = None
    # The allocator's total, or on the CPU the recording's. None if there is neither.
    allocated: int | None = None
    # The entries' bytes that are not in that total, such as a NumPy array's.
    foreign: int = 0

    @property
    def used(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def unlisted(self) -> int:
        """What is allocated and in no entry."""
        return 0 if self.allocated is None else self.allocated - (self.used - self.foreign)

    @property
    def unexplained(self) -> int:
        """What is allocated, in no entry, and from no known origin."""
        return self.unlisted - sum(origin.size - origin.listed for origin in self.origins or ())


def take(named: Iterable[Named], only: torch.device | None) -> list[Inventory]:
    by_device: dict[torch.device, list[Named]] = defaultdict(list)
    for each in named:
        by_device[each.part.device].append(each)
    gpu_blocks = _gpu_blocks() if only is None or only.type == "cuda" else None
    devices = {*by_device, *(gpu_blocks or ())} if only is None else {only}
    return [
        _of_device(device, by_device[device], None if gpu_blocks is None else gpu_blocks.get(device, {}))
        for device in sorted(devices, key=lambda device: (device.type, device.index or 0))
    ]


def _gpu_blocks() -> dict[torch.device, dict[int, int]] | None:
    """A block is larger than its storage: rounded up, and not always split from what is left of a segment."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return None
    blocks: dict[torch.device, dict[int, int]] = defaultdict(dict)
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks[torch.device("cuda", segment["device"])][address] = block["size"]
            address += block["size"]
    return blocks


def _of_device(device: torch.device, named: list[Named], gpu_blocks: dict[int, int] | None) -> Inventory:
    inventory = Inventory(device)
    recorded = recorder.live_blocks(str(device)) if device.type in ("cpu", "cuda") else None
    # torch lists a GPU's blocks. Only a recording knows the CPU's.
    blocks = gpu_blocks if device.type == "cuda" else None
    if blocks is None and recorded is not None:
        blocks = {block.address: block.size for block in recorded}
    if blocks is not None:
        inventory.allocated = sum(blocks.values())
    elif device.type == "cuda" and _targets.has_statistics():
        inventory.allocated = torch_internals.cuda_stats(device.index)["allocated_bytes"]["all"]["current"]

    region_of = _regions([*((each.part.address, each.part.size) for each in named), *(blocks or {}).items()])
    holders: dict[_Region, str] = {}
    for part, name, aliases, _ in named:
        region = region_of[part.address]
        holder, size = holders.get(region), 0 if region in holders else region.size
        holders.setdefault(region, name)
        nested = _scan.attribute(part.tensor, "is_nested")
        shape = None if nested else tuple(_scan.attribute(part.tensor, "shape"))
        elements = _scan.attribute(part.tensor, "numel")()
        inventory.entries.append(Entry(name, aliases, shape, elements, size, holder))
    if blocks is not None:
        inventory.foreign = inventory.used - sum(
            size for address, size in blocks.items() if region_of[address] in holders
        )
    if recorded is not None and blocks is not None:
        have_names = {region_of[each.part.address] for each in named if not each.numbered}
        live = [(each, region_of[each.address]) for each in recorded if blocks.get(each.address) == each.size]
        inventory.origins = _origins([(block, at in holders) for block, at in live if at not in have_names])
    return inventory


@dataclass(eq=False)
class _Region:
    start: int
    size: int


def _regions(extents: list[tuple[int, int]]) -> dict[int, _Region]:
    """Joins extents that overlap. Through NumPy or DLPack, two storages can cover the same bytes."""
    regions, last = {}, None
    for start, size in sorted(extents):
        if last is None or start >= last.start + last.size:
            last = _Region(start, size)
        last.size = max(last.size, start + size - last.start)
        regions[start] = last
    return regions


def _origins(blocks: list[tuple[recorder.LiveBlock, bool]]) -> list[Origin]:
    """Takes blocks, each with whether an entry has its bytes."""
    sizes: Counter[tuple[str | None, int | None, str | None, str]] = Counter()
    listed = sizes.copy()
    for block, is_listed in blocks:
        key = (block.file, block.line, block.label, block.category)
        sizes[key] += block.size
        listed[key] += block.size if is_listed else 0
    return [Origin(*key, size, listed[key]) for key, size in sizes.most_common()]
