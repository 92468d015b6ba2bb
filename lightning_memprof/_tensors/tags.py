"""Tags the blocks behind named tensors, whatever those are: views, shards, sparse or sharing a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

import torch

from lightning_memprof import _native
from lightning_memprof._tensors import storages
from lightning_memprof._vocabulary import Category

# A tensor, its name, and its module's path.
Named = tuple[torch.Tensor, str, str | None]


class Tags:
    def __init__(self, recorder: _native.Recorder, adopt_cpu: bool) -> None:
        self._recorder = recorder
        self._adopt_cpu = adopt_cpu
        # The bytes of the CPU storages that no allocator reports.
        self.untracked: dict[Category, int] = {}

    def tag_all(
        self, category: Category, tensors: Iterable[Named], cache: dict[str, _native.Owner] | None = None
    ) -> int:
        """As `tag_some`, for all the tensors of the category. `cache` has owners by name."""
        new, untracked = self._tag(category, tensors, cache)
        if untracked != self.untracked.get(category, 0):
            self.untracked[category] = untracked
            self._recorder.set_untracked("cpu", sum(self.untracked.values()))
        return new

    def tag_some(self, category: Category, tensors: Iterable[Named]) -> int:
        """Returns how many blocks got a new tag."""
        return self._tag(category, tensors, None)[0]

    def _tag(
        self, category: Category, tensors: Iterable[Named], cache: dict[str, _native.Owner] | None
    ) -> tuple[int, int]:
        sharers: dict[int, list[Named]] = defaultdict(list)
        for tensor, name, path in tensors:
            for part in storages.dense_parts(tensor):
                if address := storages.address(part):
                    sharers[address].append((part, name, path))
        addresses = list(sharers)
        untagged, unknown = self._recorder.untagged(category, addresses)
        adopted, untracked = self._adopt(
            {addresses[index]: sharers[addresses[index]][0][0] for index in unknown}
        )
        owners = []
        for address in (*(addresses[index] for index in untagged), *adopted):
            named = sharers[address]
            if cache is None or len(named) > 1:
                found = owner(category, named)
            else:
                found = cache.get(named[0][1]) or cache.setdefault(named[0][1], owner(category, named))
            owners.append((address, found))
        if owners:
            self._recorder.tag(owners)
        return len(owners), untracked

    def _adopt(self, unknown: dict[int, torch.Tensor]) -> tuple[list[int], int]:
        """Takes in the CPU storages that the tap can follow. Returns those, and the bytes of the others."""
        adopted, untracked = [], 0
        for address, tensor in unknown.items() if self._adopt_cpu else ():
            if tensor.is_cpu:
                size = tensor.untyped_storage().nbytes()
                if storages.reports_its_free(tensor):
                    adopted.append((address, size))
                else:
                    untracked += size
        if adopted:
            self._recorder.adopt("cpu", adopted)
        return [address for address, _ in adopted], untracked


def owner(category: Category, sharers: list[Named]) -> _native.Owner:
    tensor, name, path = sharers[0]
    name = name.encode(errors="replace").decode()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if len(sharers) == 1:
        return _native.Owner(category, name, path, None if tensor.is_nested else tuple(tensor.shape), dtype)
    # A flat buffer, such as an RNN's weights or a DDP bucket, belongs to what its tensors have in common.
    if path is not None:
        levels = zip(*((other or "").split(".") for *_, other in sharers), strict=False)
        path = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return _native.Owner(category, f"{name} and {len(sharers) - 1} more", path, None, dtype)
