"""A function with planted sizes, and ways to read what a LineProfiler says of it."""

import torch
from product import MIB

from lightning_memprof.memlab import LineProfiler

PEAK, NET = "active_bytes.all.peak", "net_bytes"


def take(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8)


def on_cpu(*functions, **options):
    return LineProfiler(*functions, target_gpu="cpu", **options)


def column(profiler, function, name):
    return [row[name] for row in profiler.display(function, [name]).rows]


def peaks(profiler, function, floor=None):
    """In MiB above the floor."""
    figures = column(profiler, function, PEAK)
    return [(figure - (figures[0] if floor is None else floor)) / MIB for figure in figures]


def nets(profiler, function):
    return [figure / MIB for figure in column(profiler, function, NET)]


def straight():
    first = take(4)
    count = 1
    take(16)
    second = take(2)
    del first
    return second, count
