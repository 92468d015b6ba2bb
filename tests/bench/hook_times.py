"""Where the default callback spends a step of the small transformer, on a GPU if there is one.

    python tests/bench/hook_times.py [--steps 500]

Each of Lightning's hooks is timed, with the booking of the allocator events that wait for it. What runs
inside the allocator takes a sampling profiler to see: `perf record` this script, and look for `_native`.
"""

import argparse
import collections
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import workloads
from product import QUIET

from lightning_memprof import MemProfCallback
from lightning_memprof._drivers.lightning.driver import LightningDriver

WARM_UP = 20


class Timers(L.Callback):
    """For each step, its time and that of each hook."""

    def __init__(self):
        self.steps, self.open, self.began = [], collections.Counter(), 0.0

    def around(self, hook):
        def timed(driver, *arguments):
            started = time.perf_counter()
            hook(driver, *arguments)
            action = arguments[0] if hook.__name__.startswith("action") else ""
            self.open[hook.__name__, action] += time.perf_counter() - started

        return timed

    def on_train_batch_end(self, *_):
        now = time.perf_counter()
        self.steps.append((now - self.began, self.open))
        self.open, self.began = collections.Counter(), now


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    count = parser.parse_args().steps + WARM_UP
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    timers, model = Timers(), workloads.SmallTransformer()
    for name, method in list(vars(LightningDriver).items()):
        # The driver's events are its only decorated methods.
        if hasattr(method, "__wrapped__"):
            setattr(LightningDriver, name, timers.around(method))
    precision = "bf16-mixed" if torch.cuda.is_available() else "32-true"
    with tempfile.TemporaryDirectory() as folder:
        options = {"callbacks": [MemProfCallback(folder), timers], "precision": precision, **QUIET}
        trainer = L.Trainer(max_steps=count, devices=1, logger=False, **options)
        trainer.fit(model, workloads.repeat(model.make_batch(), count))
    steps = timers.steps[WARM_UP:]
    shares = {
        " ".join(hook): statistics.median(hooks[hook] / step for step, hooks in steps) for hook in steps[0][1]
    }
    print(f"{statistics.median(step for step, _ in steps) * 1e3:.1f} ms a step")
    for hook, share in [*shares.items(), ("all hooks", sum(shares.values()))]:
        print(f"  {hook:32}{share:.2%}")


if __name__ == "__main__":
    main()
