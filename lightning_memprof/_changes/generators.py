"""State that is read and set by calls: random generators, the choice of attention, and small numpy arrays."""

from __future__ import annotations

import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_MAX_ARRAY_BYTES = 1 << 16


class Rewindable:
    def __init__(self, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.get, self.put, self.state = get, put, get()

    def has_moved(self) -> bool:
        # numpy's states have arrays in them, which `!=` does not reduce to one answer.
        now = self.get()
        return now != self.state if type(now) is tuple else pickle.dumps(now) != pickle.dumps(self.state)


def of_torch(devices: Iterable[torch.device], objects: Iterable[Any]) -> Iterator[Rewindable]:
    yield Rewindable(torch.get_rng_state, torch.set_rng_state)
    # `sdpa_kernel` around the model sets these, on the CPU too.
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        flags = torch.backends.cuda
        yield Rewindable(getattr(flags, f"{kernel}_sdp_enabled"), getattr(flags, f"enable_{kernel}_sdp"))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = getattr(torch, device.type)
            calls = backend.get_rng_state, backend.set_rng_state
            yield Rewindable(*(functools.partial(call, device=device) for call in calls))
    yield from (
        Rewindable(each.get_state, each.set_state) for each in objects if type(each) is torch.Generator
    )


def of_python(objects: Iterable[Any]) -> Iterator[Rewindable]:
    yield Rewindable(random.getstate, random.setstate)
    yield from (Rewindable(each.getstate, each.setstate) for each in objects if type(each) is random.Random)
    if (numpy := sys.modules.get("numpy")) is None:
        return
    for each in (numpy.random, *objects):
        if each is numpy.random or type(each) is numpy.random.RandomState:
            yield Rewindable(functools.partial(each.get_state, legacy=False), each.set_state)
        elif type(each) is numpy.random.Generator:
            source = each.bit_generator, "state"
            yield Rewindable(functools.partial(getattr, *source), functools.partial(setattr, *source))
        elif type(each) is numpy.ndarray and each.nbytes <= _MAX_ARRAY_BYTES and not each.dtype.hasobject:
            yield Rewindable(each.copy, functools.partial(numpy.copyto, each))
