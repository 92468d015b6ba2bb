"""The time that LineProfiler adds to a step, over the time that pytorch_memlab's adds, on a GPU.

    pip install pytorch_memlab==0.3.2
    python tests/bench/line_profilers.py [--rounds 3] [--json FILE] [resnet50 small-transformer]

Both profile `training_step` and the `forward` of the model's repeated block, with their default columns.
Each run is a process of its own. `--cpu` times ours alone on small models, as pytorch_memlab needs a GPU.
"""

import argparse
import contextlib
import importlib
import json
import logging
import multiprocessing
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch
import torchvision

sys.path.insert(0, str(Path(__file__).parents[1]))

import workloads
from product import QUIET

OURS, THEIRS = "lightning_memprof.memlab", "pytorch_memlab"
WARM_UP, STEPS = 10, 40
BLOCKS = {
    "resnet50": torchvision.models.resnet.Bottleneck,
    "small-transformer": torch.nn.TransformerEncoderLayer,
}
ON_CPU = {"resnet50": {"batch_size": 2, "pixels": 32}, "small-transformer": {"batch_size": 1, "length": 8}}


class Stopwatch(L.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_UP, trainer.max_steps):
            if model.on_gpu:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def step_time(name, package, cpu):
    model, watch, profiler = workloads.BY_NAME[name](**(ON_CPU[name] if cpu else {})), Stopwatch(), None
    batch = {key: tensor if cpu else tensor.pin_memory() for key, tensor in model.make_batch().items()}
    if package is not None:
        functions = (workloads.Workload.training_step, BLOCKS[name].forward)
        profiler = importlib.import_module(package).LineProfiler(*functions, target_gpu="cpu" if cpu else 0)
    options = {"accelerator": "cpu"} if cpu else {"accelerator": "cuda", "precision": "bf16-mixed"}
    trainer = L.Trainer(
        max_steps=WARM_UP + STEPS, callbacks=[watch], devices=1, logger=False, **options, **QUIET
    )
    with profiler or contextlib.nullcontext():
        trainer.fit(model, workloads.repeat(batch, WARM_UP + STEPS))
    assert profiler is None or str(profiler.display()).count("## ") == 2
    return (watch.times[1] - watch.times[0]) / STEPS


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(step_time, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BLOCKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    results = {}
    for name in arguments.workloads:
        times = {package: [] for package in (None, OURS, *(() if arguments.cpu else (THEIRS,)))}
        for round_ in range(arguments.rounds):
            for package in reversed(times) if round_ % 2 else times:
                times[package].append(in_new_process(name, package, arguments.cpu))
        plain = statistics.median(times.pop(None))
        added = {package: statistics.median(each) - plain for package, each in times.items()}
        shown = ", ".join(f"{package} adds {seconds * 1e3:.1f} ms" for package, seconds in added.items())
        print(f"{name}: {plain * 1e3:.1f} ms a step unprofiled, {shown}", flush=True)
        if THEIRS in added:
            results[name] = added[OURS] / added[THEIRS]
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
