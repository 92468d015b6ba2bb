"""Step time with the default callback over step time without it, on a GPU.

    python tests/bench/overhead.py [--rounds 3] [--json FILE] [resnet50 gpt2 small-transformer]

Each run is a process of its own, so an unprofiled one has unpatched libraries. Runs alternate, and a
run's figure is its wall time after warm-up divided by its steps, so it includes every flush.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import workloads
from product import QUIET

from lightning_memprof import MemProfCallback

WARM_UP = 10
STEPS = {"resnet50": 60, "gpt2": 30, "small-transformer": 250}


class Stopwatch(L.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_UP, trainer.max_steps):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def step_time(name, profiled):
    model, watch, steps = workloads.BY_NAME[name](), Stopwatch(), WARM_UP + STEPS[name]
    batch = {key: tensor.pin_memory() for key, tensor in model.make_batch().items()}
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [watch, MemProfCallback(folder)] if profiled else [watch]
        options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed", "logger": False}
        L.Trainer(max_steps=steps, callbacks=callbacks, **options, **QUIET).fit(
            model, workloads.repeat(batch, steps)
        )
        assert profiled == any(Path(folder).glob("**/phases-*.parquet"))
    return (watch.times[1] - watch.times[0]) / STEPS[name], torch.cuda.get_device_name()


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(step_time, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # Imported before forking, so that each run does not pay for them.
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    results = {}
    for name in arguments.workloads:
        times = {False: [], True: []}
        for round_ in range(arguments.rounds):
            for profiled in (False, True) if round_ % 2 == 0 else (True, False):
                seconds, gpu = in_new_process(name, profiled)
                times[profiled].append(seconds)
        ratios = [on / off for on, off in zip(times[True], times[False], strict=True)]
        results[name] = statistics.median(ratios)
        print(
            f"{name} on {gpu}: {statistics.median(times[False]) * 1e3:.1f} ms a step unprofiled, "
            f"ratio {results[name]:.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
