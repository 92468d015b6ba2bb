"""Jobs that could make the profiler's own cost grow: `python costly.py JOB FOLDER SCALE [unprofiled]`.

Each prints JSON: the CPU time of a step or stage in each tenth of the run, with our threads' share; the
bytes on disk after each tenth; and the highest resident size. A scale of 1 is the usual size.
"""

import json
import logging
import random
import resource
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path

import lightning as L
import planted
import torch
from product import MIB, QUIET

from lightning_memprof import MemProfCallback


class Job(planted.Tiny):
    steps = 200

    def __init__(self, scale):
        super().__init__()
        self.random, self.steps = random.Random(0), int(self.steps * scale)

    def batches(self):
        return ({"x": torch.ones(4, 8), "y": torch.ones(4), "ids": ["a", "b"]} for _ in range(self.steps))

    def training_step(self, batch, batch_idx):
        self.work(batch, batch_idx)
        return self.layer(batch["x"]).sum()

    def work(self, batch, step):
        pass

    def run(self, trainer):
        trainer.fit(self, self.batches())


class KeptLabels(Job):
    """Its batch has strings too, so it is not one of plain tensors."""

    steps = 4000

    def work(self, batch, step):
        self.kept.append(batch["y"])


class KeptSizes(Job):
    steps = 4000

    def work(self, batch, step):
        self.kept.append(torch.empty(self.random.randrange(1, 100_000), dtype=torch.uint8))  # kept sizes


class Steady(Job):
    """It has 1,000 parameter tensors for each unit of scale, and as many steps at any scale."""

    def __init__(self, scale):
        super().__init__(1)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(int(500 * scale)))
        self.register_buffer("average", torch.zeros(8))

    def expert(self, step):
        return self.experts[0]

    def training_step(self, batch, batch_idx):
        self.work(batch, batch_idx)
        return self.expert(batch_idx)(batch["x"]).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class ReassignedBuffer(Steady):
    def work(self, batch, step):
        self.average = 0.9 * self.average + 0.1


class LateExperts(Steady):
    """In each step, one more expert gets its first gradient and its optimizer state."""

    def expert(self, step):
        return self.experts[step % len(self.experts)]


class Recursion(Job):
    """Nearly every call has a stack that no other had."""

    steps = 1500

    def descend(self, x, depth):
        if depth == 0:
            return x
        if self.random.random() < 0.5:
            return self.descend(x.tanh(), depth - 1)
        return self.descend(x.sin(), depth - 1)

    def work(self, batch, step):
        for _ in range(16):
            self.descend(torch.ones(8), 30)


class RecursionThenLeak(Recursion):
    def work(self, batch, step):
        super().work(batch, step)
        if step >= self.steps * 0.9:
            self.kept.append(torch.empty(MIB // 4))  # late leak


class Stages(Job):
    """Each of its steps is a stage of one batch."""

    def predict_step(self, batch, batch_idx):
        self.layer(batch)

    def run(self, trainer):
        for _ in range(self.steps):
            trainer.predict(self, iter([torch.ones(4, 8)]))


JOBS = {
    job.__name__: job
    for job in (KeptLabels, KeptSizes, Steady, ReassignedBuffer, LateExperts, Recursion, Stages)
}


class Tenths(L.Callback):
    def __init__(self, folder, steps):
        self.folder, self.length, self.seen = Path(folder), steps // 10, 0
        self.times, self.sizes, self.own_time = [], [], 0.0

    def on_train_batch_start(self, *_, **__):
        if self.seen % self.length == 0:
            self.mark()
        self.seen += 1

    on_predict_batch_start = on_train_batch_start

    def mark(self):
        started = time.process_time()
        self.times.append(started - self.own_time)
        if len(self.times) in (6, 11):
            # At each half's end, the writer gets the time to save it.
            time.sleep(1.5)
        self.sizes.append(sum(file.stat().st_size for file in self.folder.glob("memprof/*/*/[a-z]*")))
        self.own_time += time.process_time() - started


def measure(name, folder, scale, profiled=True):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    job = globals()[name](float(scale))
    tenths = Tenths(folder, job.steps)
    # One more, so that the last tenth ends as the others do.
    job.steps += 1
    callbacks = [tenths, MemProfCallback(folder)] if profiled else [tenths]
    started = time.monotonic()
    job.run(L.Trainer(devices=1, max_epochs=1, logger=False, callbacks=callbacks, **QUIET))
    return {
        "steps": job.steps,
        "seconds": [(after - before) / tenths.length for before, after in pairwise(tenths.times)],
        "wall_seconds": time.monotonic() - started,
        "disk_bytes": tenths.sizes[1:],
        "resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:4], profiled=len(sys.argv) == 4)))
