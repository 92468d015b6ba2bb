"""The columns that a line profile can have."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

NET, HITS = "net_bytes", "hits"
DEFAULT_COLUMNS = ("active_bytes.all.peak", "reserved_bytes.all.peak", NET)
ALLOCATED_PEAK = "allocated_bytes.all.peak"

# `memory_stats()` is empty until CUDA starts, and a misspelt column should not wait for that.
_POOLED = (
    "allocation|segment|active|inactive_split|(allocated|reserved|active|inactive_split|requested)_bytes"
    r"|reserved_bytes_by_private_pools\.\d+_\d+"
)
_KNOWN = re.compile(
    rf"(({_POOLED})\.(all|large_pool|small_pool)|oversize_(allocations|segments))"
    r"\.(current|peak|allocated|freed)"
    rf"|num_(alloc_retries|ooms|oom_rejections|sync_all_streams|device_alloc|device_free)|max_split_size|{NET}|{HITS}"
)


class Column(NamedTuple):
    name: str
    # One of torch's statistics, such as `active_bytes.all`, and which of its four figures.
    stat: str
    measure: str

    @property
    def is_bytes(self) -> bool:
        return "bytes" in self.name or self.name == "max_split_size"


def parse(names: str | Iterable[str]) -> tuple[Column, ...]:
    columns = {}
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str) or not (_KNOWN.fullmatch(name) or name in _present_keys()):
            raise ValueError(
                f"{name!r} is not a column. Use {NET!r}, {HITS!r} or a key of torch.cuda.memory_stats(), "
                f"such as {ALLOCATED_PEAK!r}."
            )
        stat, _, measure = name.rpartition(".")
        if name == NET:
            stat, measure = "allocated_bytes.all", "net"
        elif not stat:
            stat, measure = name, "allocated" if name.startswith("num_") else "current"
        columns[name] = Column(name, stat, measure)
    return tuple(columns.values())


def _present_keys() -> Iterable[str]:
    """A newer torch may have more."""
    native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    return torch.cuda.memory_stats(0) if native else ()
