"""The time that LineProfiler adds to a step, over the time that pytorch_memlab's adds, on a GPU.

    pip install pytorch_memlab==0.3.2
    python tests/bench/line_profilers.py [--rounds 15] [--json FILE] [resnet50 small-transformer]

Both profile `training_step` and the `forward` of the model's repeated block, with their default columns.
They take turns within one fit. `--cpu` times ours alone on small inputs, as pytorch_memlab needs a GPU.
`--cpu-time` counts the process's CPU time, which a busy machine disturbs less than the clock.
"""

import argparse
import importlib
import json
import logging
import statistics
import sys
import time
import timeit
import warnings
from pathlib import Path

import lightning as L
import torch
import torchvision

from lightning_memprof.memlab import LineProfiler

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import workloads
from product import QUIET

# pytorch_memlab empties the cache when it is enabled, so each turn warms up again.
WARM_UP, STEPS = 2, 4
BLOCKS = {
    "resnet50": torchvision.models.resnet.Bottleneck,
    "small-transformer": torch.nn.TransformerEncoderLayer,
}
ON_CPU = {"resnet50": {"batch_size": 2, "pixels": 32}, "small-transformer": {"batch_size": 1, "length": 8}}


class Turns(L.Callback):
    def __init__(self, profilers, clock):
        self.profilers, self.clock = profilers, clock
        self.times = [[] for _ in profilers]

    def now(self, model):
        if model.on_gpu:
            torch.cuda.synchronize()
        return self.clock()

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        turn, self.step = divmod(batch_idx, WARM_UP + STEPS)
        self.whose = turn % len(self.profilers)
        if self.step == 0:
            self.profilers[self.whose].enable()
        elif self.step == WARM_UP:
            self.began = self.now(model)

    def on_train_batch_end(self, trainer, model, *_):
        if self.step + 1 == WARM_UP + STEPS:
            self.times[self.whose].append((self.now(model) - self.began) / STEPS)
            self.profilers[self.whose].disable()


def step_times(name, classes, rounds, cpu, clock):
    """The unprofiled step, then what each profiler adds to it."""
    model = workloads.BY_NAME[name](**(ON_CPU[name] if cpu else {}))
    batch = {key: tensor if cpu else tensor.pin_memory() for key, tensor in model.make_batch().items()}
    functions, target = (workloads.Workload.training_step, BLOCKS[name].forward), "cpu" if cpu else 0
    # With no functions, ours does nothing.
    turns = Turns([LineProfiler(), *(each(*functions, target_gpu=target) for each in classes)], clock)
    steps = rounds * len(turns.profilers) * (WARM_UP + STEPS)
    options = {"accelerator": "cpu"} if cpu else {"accelerator": "cuda", "precision": "bf16-mixed"}
    trainer = L.Trainer(max_steps=steps, callbacks=[turns], devices=1, logger=False, **options, **QUIET)
    trainer.fit(model, workloads.repeat(batch, steps))
    assert all(str(each.display()).count("## ") == 2 for each in turns.profilers[1:])
    plain, *others = turns.times
    added = [[theirs - own for theirs, own in zip(each, plain, strict=True)] for each in others]
    return map(statistics.median, (plain, *added))


def unit_costs(device, clock):
    """In microseconds: of a profiled line that allocates nothing, and of a call to another function."""

    def other():
        pass

    def lines():
        for _ in range(10_000):
            pass

    def calls():
        for _ in range(20_000):
            other()

    def each(function):
        return min(timeit.repeat(function, timer=clock, number=1, repeat=9)) / 20_000 * 1e6

    line, call = each(lines), each(calls)
    with LineProfiler(lines, target_gpu=device):
        torch.empty(1, device=device)
        return each(lines) - line, each(calls) - call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BLOCKS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    classes = [LineProfiler]
    if not arguments.cpu:
        classes.append(importlib.import_module("pytorch_memlab").LineProfiler)

    line, call = unit_costs("cpu" if arguments.cpu else "cuda:0", clock)
    print(f"ours adds {line:.1f} us to a profiled line, and {call:.2f} us to other calls", flush=True)
    ratios = {}
    for name in arguments.workloads:
        plain, ours, *theirs = step_times(name, classes, arguments.rounds, arguments.cpu, clock)
        shown = f"{name}: {plain * 1e3:.1f} ms a step unprofiled, ours adds {ours * 1e3:.1f} ms"
        if theirs:
            ratios[name] = ours / theirs[0]
            shown += f", pytorch_memlab's {theirs[0] * 1e3:.1f} ms: {ratios[name]:.2f}"
        print(shown, flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(ratios))


if __name__ == "__main__":
    main()
