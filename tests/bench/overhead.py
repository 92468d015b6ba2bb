"""Step time with a profiler over step time without one.

    python tests/bench/overhead.py [--rounds 3] [--peers] [--json FILE] [WORKLOAD...]

`cpu-transformer` runs on one CPU thread, and the other workloads on a GPU. A round has two processes,
of which the unprofiled one has unpatched libraries. They take turns of five steps, so that a machine's
changes of speed affect both. Each one's figure is its wall time after warm-up, with every flush in it.
"""

import argparse
import contextlib
import importlib.util
import json
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import PyTorchProfiler

sys.path.insert(0, str(Path(__file__).parents[1]))

import workloads
from product import QUIET

from lightning_memprof import MemProfCallback

WARM_UP, TURN = 10, 5
STEPS = {"resnet50": 60, "gpt2": 30, "small-transformer": 250, "cpu-transformer": 100}
OURS = "lightning-memprof"


def history(folder):
    torch.cuda.memory._record_memory_history(stacks="python")
    return {}


def torch_profiler(folder):
    always = torch.profiler.schedule(wait=0, warmup=1, active=10**6)
    return {"profiler": PyTorchProfiler(folder, profile_memory=True, export_to_chrome=False, schedule=always)}


def line_profiler(folder):
    import pytorch_memlab

    pytorch_memlab.LineProfiler(workloads.Workload.training_step, torch.nn.Linear.forward).enable()
    return {}


# Each gives the Trainer's arguments.
PROFILERS = {
    "none": lambda folder: {},
    OURS: lambda folder: {"callbacks": [MemProfCallback(folder)]},
    "DeviceStatsMonitor": lambda folder: {"callbacks": [DeviceStatsMonitor()], "log_every_n_steps": 1},
    "PyTorchProfiler": torch_profiler,
    "_record_memory_history": history,
    "pytorch_memlab": line_profiler,
}


class Stopwatch(L.Callback):
    def __init__(self, own_turn, other_turn):
        self.own_turn, self.other_turn, self.seconds = own_turn, other_turn, 0.0

    def on_train_start(self, trainer, model):
        assert self.own_turn.acquire(timeout=300)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if (batch_idx + 1) % TURN:
            return
        if model.on_gpu:
            torch.cuda.synchronize()
        if batch_idx >= WARM_UP:
            self.seconds += time.perf_counter() - self.began
        self.other_turn.release()
        assert self.own_turn.acquire(timeout=300)
        if batch_idx + 1 == trainer.max_steps:
            self.other_turn.release()
            # Some profilers take minutes over their summary.
            raise StopTraining
        self.began = time.perf_counter()


class StopTraining(Exception):
    pass


def train(name, profiler, watch, results):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    on_gpu, steps = name != "cpu-transformer", WARM_UP + STEPS[name]
    torch.manual_seed(0)
    model = workloads.BY_NAME[name if on_gpu else "small-transformer"]()
    batch = {key: tensor.pin_memory() if on_gpu else tensor for key, tensor in model.make_batch().items()}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cuda", "precision": "bf16-mixed"} if on_gpu else {"accelerator": "cpu"}
        options |= QUIET | PROFILERS[profiler](folder)
        options["callbacks"] = [watch, *options.get("callbacks", ())]
        with contextlib.suppress(StopTraining):
            trainer = L.Trainer(max_steps=steps, devices=1, logger=CSVLogger(folder), **options)
            trainer.fit(model, workloads.repeat(batch, steps))
        assert (profiler == OURS) == any(Path(folder).glob("**/phases-*.parquet"))
    results.send((watch.seconds / STEPS[name], torch.cuda.get_device_name() if on_gpu else "CPU"))


def one_round(name, profiler):
    """The step's time without the profiler and with it, and the hardware."""
    fork = multiprocessing.get_context("fork")
    turns, pipes = [fork.Semaphore(1), fork.Semaphore(0)], []
    for each, order in (("none", turns), (profiler, turns[::-1])):
        ours, theirs = fork.Pipe()
        fork.Process(target=train, args=(name, each, Stopwatch(*order), theirs)).start()
        theirs.close()
        pipes.append(ours)
    (off, hardware), (on, _) = (pipe.recv() for pipe in pipes)
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    return off, on, hardware


def compare(name, profiler, rounds):
    offs, ons, hardware = zip(*(one_round(name, profiler) for _ in range(rounds)), strict=True)
    ratios = [on / off for on, off in zip(ons, offs, strict=True)]
    print(
        f"{name} on {hardware[0]}, {statistics.median(offs) * 1e3:.1f} ms a step, with {profiler}: "
        f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", action="store_true", help="time other profilers too")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # Imported before forking, so that each run does not pay for them.
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    results = {}
    for name in arguments.workloads:
        results[name] = compare(name, OURS, arguments.rounds)
        peers = ["none", "DeviceStatsMonitor", "PyTorchProfiler"]
        if name != "cpu-transformer":
            peers += ["_record_memory_history", *filter(importlib.util.find_spec, ["pytorch_memlab"])]
        for peer in peers if arguments.peers else ():
            compare(name, peer, arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
