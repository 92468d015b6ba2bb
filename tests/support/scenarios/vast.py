"""Jobs that leak a tensor and an array in every step, beside very many Python objects in some shape."""

import copyreg
import gc
import random
import re
import time
from itertools import pairwise
from pathlib import Path

import jobs
import numpy as np
import planted
import torch
from product import MIB


class Node:
    def __init__(self, *neighbours):
        self.neighbours = list(neighbours)


def chain(count):
    head = Node()
    for _ in range(count // 2):
        head = Node(head)
    return head


def graph(count):
    nodes = [Node() for _ in range(count // 2)]
    for node in nodes:
        node.neighbours += random.choices(nodes, k=3)
    return nodes


def tree(count):
    return [tree(count // 16) for _ in range(16)] if count > 1 else []


def attributes(count):
    made = Node()
    vars(made).update((f"name{number}", []) for number in range(count // 2))
    return made


def fragments(count):
    """Every other block of the C library's heap is free."""
    corpus = [f"{index} ".ljust(520) for index in range(count)]
    random.shuffle(corpus)
    return corpus[: count // 2]


SHAPES = {
    "chain": chain,
    "graph": graph,
    "tree": tree,
    "attributes": attributes,
    "fragments": fragments,
    "records": lambda count: [{"id": [number]} for number in range(count // 2)],
    "rows": lambda count: [[[] for _ in range(2000)] for _ in range(count // 2000)],
    "table": lambda count: {(number,): Node() for number in range(count // 3)},
    "set": lambda count: {Node() for _ in range(count // 2)},
    "tensors": lambda count: list(torch.zeros(count // 5).unbind()),
}


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def leak(shape, count, steps, in_a_library=False):
    """Says the longest step's processor time, and the most memory that was not the job's own."""

    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            moments.append(time.thread_time())
            peaks.append(peak_mebibytes() - 2 * batch_idx)
            holder = copyreg if in_a_library else self
            holder.arrays.append(np.ones(MIB // 8))  # arrays
            holder.tensors.append(torch.ones(MIB // 4))  # tensors
            return super().training_step(batch, batch_idx)

    # So that no pause is the collector's.
    gc.disable()
    model, runner, moments, peaks = Model(), jobs.trainer(), [], []
    model.vast = SHAPES[shape](count)
    vars(copyreg if in_a_library else model).update(arrays=[], tensors=[])
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    runner.fit(model, planted.loader(steps))
    jobs.say("longest", max(later - earlier for earlier, later in pairwise(moments)))
    jobs.say("added", max(peaks) - peaks[0])
