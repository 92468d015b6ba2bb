"""Jobs whose other threads change what we read."""

import collections
import copyreg
import gc
import sys
import threading
import time
import types

import jobs
import numpy as np
import planted
import torch

STEPS, ITEMS = 30, 300
SPARE = np.ones(1 << 16)


def churn(change):
    """Calls `change` with a new key and the key to drop, for ever, and takes the GIL as often as it can."""

    def loop():
        for number in range(ITEMS, sys.maxsize):
            change(f"key{number}", None)
            time.sleep(0)
            change(None, f"key{number - ITEMS}")
            time.sleep(0)

    for number in range(ITEMS):
        change(f"key{number}", None)
    sys.setswitchinterval(1e-6)
    threading.Thread(target=loop, daemon=True).start()


def in_a_dict(table, make=lambda: torch.ones(1)):
    item = make()
    return lambda new, old: table.pop(old) if new is None else table.update({new: item})


def in_a_deque(queue):
    item = torch.ones(1)
    return lambda new, old: queue.popleft() if new is None else queue.append(item)


class Batch:
    def __init__(self):
        self.data, self.queue, self.table = torch.ones(2, 8), collections.deque(), {}


class Model(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Module()
        self.bounded = collections.deque(maxlen=2 * ITEMS)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), momentum=0.9)

    def training_step(self, batch, batch_idx):
        self.kept.append(torch.empty(1 << 20))
        return self.layer(batch.data).sum()

    def configure_optimizers(self):
        return self.optimizer


def changing(place):
    """The change lasts from before the first step to the loop's end: outside that, Lightning reads too."""
    batch, model = Batch(), Model()
    changes = {
        "batch deque": lambda: in_a_deque(batch.queue),
        "batch dict": lambda: in_a_dict(batch.table),
        "bounded deque": lambda: in_a_deque(model.bounded),
        "optimizer state": lambda: in_a_dict(model.optimizer.state[model.layer.weight]),
        "buffers": lambda: in_a_dict(model.spare._buffers),
        "submodules": lambda: in_a_dict(model.spare._modules, torch.nn.Identity),
        "sys.modules": lambda: in_a_dict(sys.modules, lambda: types.ModuleType("made")),
    }
    change, is_on = changes[place](), threading.Lock()

    def unless_over(new, old):
        with is_on:
            change(new, old)

    model.on_train_start = lambda: churn(unless_over)
    model.on_train_end = is_on.acquire
    jobs.trainer().fit(model, (batch for _ in range(STEPS)))


def resizing():
    """A thread resizes arrays that the model and a global lead to, while a leak gets the job searched."""

    def loop():
        while True:
            for holder in (model.spare, model):
                holder.array.resize(len(holder.array) ^ 1)
            SPARE.resize(len(SPARE) ^ 1)
            seen.add(gc.isenabled())

    model, seen = Model(), set()
    model.kept = collections.deque(maxlen=1)
    model.array, model.spare.array = np.ones(1 << 16), np.ones(1 << 16)
    # Each of these is read by calls into torch.
    model.odd = [
        torch.ones(2, requires_grad=True).exp().exp(),
        torch.ones(2).numpy(),
        torch.ones(2).share_memory_(),
    ]
    model.on_train_batch_end = lambda *_: copyreg.dispatch_table.update(
        {object(): (np.ones(1 << 17), torch.ones(1 << 18))}
    )
    sys.addaudithook(lambda *_: seen.add(gc.isenabled()))
    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=loop, daemon=True)).start()
    jobs.trainer().fit(model, (Batch() for _ in range(STEPS * 2)))
    jobs.say("unharmed", [thread.is_alive(), list(seen)])
