"""Step time with a profiler over step time without one.

    python tests/bench/overhead.py [--rounds 3] [--peers] [--json FILE] [WORKLOAD...]

`cpu-transformer` runs on one CPU thread, and the other workloads on a GPU. In a round, each profiler has
a process, and so does the unprofiled job, whose libraries are unpatched. They take turns of about a
third of a second, so that a machine's changes of speed affect all alike, and each round has another
order. A process's figure is its wall time after warm-up, with every flush in it.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import logging
import multiprocessing
import multiprocessing.connection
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

WARM_UP = 10
# The steps of a turn, the turns, and how many processes fit on an 80 GB card.
PLANS = {
    "resnet50": (5, 8, 7),
    "gpt2": (5, 4, 3),
    "small-transformer": (20, 10, 7),
    "cpu-transformer": (5, 20, 7),
}
BASELINE, OURS = "baseline", "lightning-memprof"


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
    BASELINE: lambda folder: {},
    "no profiler": lambda folder: {},
    OURS: lambda folder: {"callbacks": [MemProfCallback(folder)]},
    "DeviceStatsMonitor": lambda folder: {"callbacks": [DeviceStatsMonitor()], "log_every_n_steps": 1},
    "PyTorchProfiler": torch_profiler,
    "_record_memory_history": history,
    "pytorch_memlab": line_profiler,
}


class Stopwatch(L.Callback):
    def __init__(self, steps, own_turn, next_turn):
        self.steps, self.own_turn, self.next_turn, self.seconds = steps, own_turn, next_turn, 0.0

    def on_train_start(self, trainer, model):
        assert self.own_turn.acquire(timeout=300)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        timed = batch_idx + 1 - WARM_UP
        if timed < 0 or timed % self.steps:
            return
        if model.on_gpu:
            torch.cuda.synchronize()
        if timed > 0:
            self.seconds += time.perf_counter() - self.began
        self.next_turn.release()
        assert self.own_turn.acquire(timeout=300)
        if batch_idx + 1 == trainer.max_steps:
            self.next_turn.release()
            # Some profilers take minutes over their summary.
            raise StopTraining
        self.began = time.perf_counter()


class StopTraining(Exception):
    pass


def train(name, profiler, watch, results, log):
    os.dup2(log.fileno(), 2)
    on_gpu, steps = name != "cpu-transformer", WARM_UP + PLANS[name][0] * PLANS[name][1]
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
    results.send((watch.seconds / (steps - WARM_UP), torch.cuda.get_device_name() if on_gpu else "CPU"))


def one_round(name, profilers):
    """Each one's step time, and the hardware."""
    fork = multiprocessing.get_context("fork")
    turns, running, times = [fork.Semaphore(index == 0) for index in range(len(profilers))], {}, {}
    with contextlib.ExitStack() as cleanup:
        for profiler, own_turn, next_turn in zip(profilers, turns, [*turns[1:], turns[0]], strict=True):
            (ours, theirs), log = fork.Pipe(), cleanup.enter_context(tempfile.TemporaryFile("w+"))
            watch = Stopwatch(PLANS[name][0], own_turn, next_turn)
            process = fork.Process(target=train, args=(name, profiler, watch, theirs, log))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            running[ours] = profiler, log
        while running:
            for pipe in multiprocessing.connection.wait(running):
                profiler, log = running.pop(pipe)
                try:
                    times[profiler], hardware = pipe.recv()
                except EOFError:
                    log.seek(0)
                    sys.exit(f"The job with {profiler} died:\n{log.read()}")
    return times, hardware


def compare(name, profilers, rounds):
    """The median ratio of each."""
    order, results = collections.deque([BASELINE, *profilers]), []
    for _ in range(rounds):
        times, hardware = one_round(name, list(order))
        results.append(times)
        order.rotate()
    print(
        f"{name} on {hardware}, {statistics.median(times[BASELINE] for times in results) * 1e3:.1f} ms a step"
    )
    medians = {}
    for profiler in profilers:
        ratios = [times[profiler] / times[BASELINE] for times in results]
        medians[profiler] = statistics.median(ratios)
        print(f"  {profiler:24}{medians[profiler]:.3f} ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(PLANS))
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
        peers = ["no profiler", "DeviceStatsMonitor", "PyTorchProfiler"]
        if name != "cpu-transformer":
            peers += ["_record_memory_history", *filter(importlib.util.find_spec, ["pytorch_memlab"])]
        profilers, at_once = [OURS, *(peers if arguments.peers else ())], PLANS[name][2] - 1
        medians = {}
        for first in range(0, len(profilers), at_once):
            medians |= compare(name, profilers[first : first + at_once], arguments.rounds)
        results[name] = medians[OURS]
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
