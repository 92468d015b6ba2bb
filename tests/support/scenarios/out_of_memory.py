"""Runs each case of `CASES` until it fails under a cap of 600 MiB, in a process of its own.

Arguments: the accelerator and the log folder. Each case's stderr goes to `<case>.txt` there.
"""

import gc
import multiprocessing
import os
import re
import resource
import sys
from pathlib import Path

import planted
import torch
import torch._dynamo  # Once, and not in each child.
from lightning.pytorch.tuner import Tuner
from product import MIB

CAP = 600 * MIB


class Capped(planted.Tiny):
    validation_step = None

    def __init__(self, work):
        super().__init__()
        self.work, self.total, self.batch_size = work, 0, 1

    def setup(self, stage):
        if self.trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
            return
        (size,) = re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())
        resource.setrlimit(resource.RLIMIT_AS, (int(size) * 1024 + CAP, resource.RLIM_INFINITY))

    def block(self, mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=self.device)  # block

    def train_dataloader(self):
        return planted.loader(100)

    def training_step(self, batch, batch_idx):
        self.work(self, self.layer(batch))
        torch.empty(100 * MIB, dtype=torch.uint8, device=self.device)  # innocent
        return super().training_step(batch, batch_idx)


def leak(model, _):
    model.kept.append(model.block(40))


def graph(model, output):
    model.total = model.total + output.repeat(1, 20 << 15).tanh().mean()


def cycle(model, _):
    gc.disable()
    batch = {"data": model.block(40)}
    batch["itself"] = batch


def demand(model, _):
    if model.global_step == 2:
        model.activations = [model.block(180) for _ in range(3)]


def leftover(model, _):
    if model.global_step == 0:
        model.loaded = model.block(400)
    if model.global_step == 5:
        model.wider = model.block(120)


def huge(model, _):
    model.block(1 << 20)


def caught(model, _):
    try:
        model.block(700)
    except RuntimeError:
        model.trainer.should_stop = model.global_step == 2


def tuner(model, _):
    model.block(model.batch_size * 50)


CASES = [leak, graph, cycle, demand, leftover, huge, caught, tuner]


def run(case, accelerator, folder):
    os.dup2(os.open(folder / f"{case.__name__}.txt", os.O_WRONLY | os.O_CREAT), 2)
    trainer = planted.trainer(folder / case.__name__, accelerator=accelerator, min_epochs=0)
    if case is tuner:
        Tuner(trainer).scale_batch_size(Capped(case))
    else:
        trainer.fit(Capped(case))


if __name__ == "__main__":
    for case in CASES:
        process = multiprocessing.get_context("fork").Process(
            target=run, args=(case, sys.argv[1], Path(sys.argv[2]))
        )
        process.start()
        process.join()
        print(case.__name__, process.exitcode)
