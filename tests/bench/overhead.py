"""Step time with a profiler over step time without one.

    python tests/bench/overhead.py [--rounds 3] [--peers] [--json FILE] [WORKLOAD...]

`cpu-transformer` runs on one CPU thread, and the other workloads on a GPU. Each run is a process of its
own, so an unprofiled one has unpatched libraries. Runs take turns, and a run's figure is its wall time
after warm-up divided by its steps, so it includes every flush.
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
from concurrent.futures import ProcessPoolExecutor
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
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_UP, trainer.max_steps):
            if model.on_gpu:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
        if len(self.times) == 2:
            # Some profilers take minutes over their summary.
            raise StopTraining


class StopTraining(Exception):
    pass


def step_time(name, profiler):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    on_gpu, steps = name != "cpu-transformer", WARM_UP + STEPS[name]
    model, watch = workloads.BY_NAME[name if on_gpu else "small-transformer"](), Stopwatch()
    batch = {key: tensor.pin_memory() if on_gpu else tensor for key, tensor in model.make_batch().items()}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cuda", "precision": "bf16-mixed"} if on_gpu else {"accelerator": "cpu"}
        options |= QUIET | PROFILERS[profiler](folder)
        options["callbacks"] = [watch, *options.get("callbacks", ())]
        with contextlib.suppress(StopTraining):
            L.Trainer(max_steps=steps, devices=1, logger=CSVLogger(folder), **options).fit(
                model, workloads.repeat(batch, steps)
            )
        assert (profiler == OURS) == any(Path(folder).glob("**/phases-*.parquet"))
    return (watch.times[1] - watch.times[0]) / STEPS[name], torch.cuda.get_device_name() if on_gpu else "CPU"


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(step_time, *arguments).result()


def compare(name, profilers, rounds):
    times = {profiler: [] for profiler in profilers}
    for round_ in range(rounds):
        for profiler in profilers if round_ % 2 == 0 else reversed(profilers):
            seconds, hardware = in_new_process(name, profiler)
            times[profiler].append(seconds)
    print(f"{name} on {hardware}: {statistics.median(times['none']) * 1e3:.1f} ms a step unprofiled")
    medians = {}
    for profiler in profilers[1:]:
        ratios = [on / off for on, off in zip(times[profiler], times["none"], strict=True)]
        medians[profiler] = statistics.median(ratios)
        print(f"  {profiler}: {medians[profiler]:.3f} ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)
    return medians[OURS]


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
        on_gpu = 5 if importlib.util.find_spec("pytorch_memlab") is None else 6
        count = 2 if not arguments.peers else 4 if name == "cpu-transformer" else on_gpu
        results[name] = compare(name, list(PROFILERS)[:count], arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
