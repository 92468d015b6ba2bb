"""Asks the kernel how much of a buffer is really there.

An array from `zeros` or `empty` takes no memory until it is written to, and one in a mapped file takes none
that is the process's own.
"""

from __future__ import annotations

import mmap
import os
import sys
from bisect import bisect_right
from pathlib import Path

# Asking takes 30 microseconds, which a smaller buffer is not worth.
_LARGE_BYTES = 1 << 20
_SAMPLED_PAGES = 16
# The bits of a page's entry in /proc/self/pagemap.
_ENTRY_BYTES = 8
_EXISTS, _IN_A_FILE, _EXCLUSIVE = 3 << 62, 1 << 61, 1 << 56


def is_large(size: int) -> bool:
    return size >= _LARGE_BYTES


def resident_bytes(address: int, size: int, *, exclusive: bool) -> int:
    """An estimate from a few pages. With `exclusive`, those that a fork still shares do not count."""
    if not is_large(size):
        return size
    entries = _entries(address, size)
    own = [entry for entry in entries if entry & _EXISTS and not entry & _IN_A_FILE]
    counted = sum(not exclusive or bool(entry & _EXCLUSIVE) for entry in own)
    return size * counted // len(entries) if entries else size


def unchanged_file_bytes(sizes: dict[int, int]) -> int:
    """How much of these buffers, by address, is in mapped files and has not been copied by a write."""
    lines = (line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    # Shared memory has a file's name too, and is not page cache.
    files = (
        fields[0]
        for fields in lines
        if fields[4] != "0" and not fields[-1].startswith(("/dev/", "(deleted)"))
    )
    bounds = [int(bound, 16) for span in files for bound in span.split("-")]
    mapped = [(address, size) for address, size in sizes.items() if bisect_right(bounds, address) % 2]
    # A small one is taken to be unchanged.
    return sum(
        size - resident_bytes(address, size, exclusive=False) * is_large(size) for address, size in mapped
    )


def _entries(address: int, size: int) -> list[int]:
    """Those of some evenly spaced pages. There are none where the kernel does not give them."""
    places = (address + size * (2 * index + 1) // (2 * _SAMPLED_PAGES) for index in range(_SAMPLED_PAGES))
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            raw = [
                os.pread(file.fileno(), _ENTRY_BYTES, place // mmap.PAGESIZE * _ENTRY_BYTES)
                for place in places
            ]
    except OSError:
        return []
    return [int.from_bytes(entry, sys.byteorder) for entry in raw]
