"""What the default callback costs in start-up time, host memory, GPU memory and disk.

    python tests/bench/footprint.py [--steps 10000 100000]

It trains a small model on batches of varying size, on a GPU if there is one.
"""

import argparse
import logging
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import pyarrow.parquet as pq
import torch
import torch._dynamo

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import workloads
from product import MIB, QUIET


class Perceptron(workloads.Workload):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))

    def loss(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 9:
            self.warm = time.perf_counter()

    def on_train_end(self):
        self.resident = status("VmRSS")
        self.on_the_gpu = held_on_the_gpu() if self.on_gpu else 0


def held_on_the_gpu():
    """By this process. Where nvidia-smi does not list it, by all on the card."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.check_output(query, text=True) if shutil.which(query[0]) else ""
    if own := re.search(rf"^{os.getpid()}, (\d+)$", listed, re.MULTILINE):
        return int(own[1]) * MIB
    free, total = torch.cuda.mem_get_info()
    return total - free


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def train(folder, steps):
    """Unprofiled without a folder."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    sizes, model, callbacks = random.Random(0), Perceptron(), []
    loader = torch.utils.data.DataLoader(
        range(steps), batch_size=None, collate_fn=lambda _: torch.ones(sizes.randint(16, 1024), 16)
    )
    started = time.perf_counter()
    if folder is not None:
        from lightning_memprof import MemProfCallback

        callbacks.append(MemProfCallback(folder))
    L.Trainer(max_epochs=1, devices=1, logger=False, callbacks=callbacks, **QUIET).fit(model, loader)
    return model.warm - started, model.resident, status("VmHWM"), model.on_the_gpu


def added(folder, steps, start_method):
    figures = []
    for argument in (folder, None):
        with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
            figures.append(pool.submit(train, argument, steps).result())
    return [on - off for on, off in zip(*figures, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[10_000, 100_000])
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        starts = sorted(added(folder, 10, "fork")[0] for _ in range(7))
    print(
        f"start-up, to the end of step 9: +{starts[3]:.3f} s ({starts[0]:.3f} to {starts[-1]:.3f})",
        flush=True,
    )
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as folder:
            # A forked process would not have the pages of torch's libraries in its RSS to begin with.
            _, resident, highest, on_the_gpu = added(folder, steps, "spawn")
            files = list(Path(folder).glob("**/*.parquet"))
            samples = [file for file in files if "_samples" in file.name]
            times = pq.ParquetFile(min(Path(folder).glob("**/phases-*"))).read()["time_us"].to_pylist()
            seconds = (max(times) - min(times)) / 1e6
            sampled = sum(file.stat().st_size for file in samples)
            rest = sum(file.stat().st_size for file in files) - sampled
            # A file's footer is the same however long the run is.
            footers = sum(pq.ParquetFile(file).metadata.serialized_size for file in samples)
        print(
            f"{steps:,} steps in {seconds:.0f} s: host +{resident / MIB:.1f} MiB, "
            f"and +{highest / MIB:.1f} MiB while sealing; "
            f"GPU +{on_the_gpu} B; disk {rest / steps:.0f} B a step, and for samples "
            f"{(sampled - footers) / seconds:.0f} B a second plus {footers} B",
            flush=True,
        )


if __name__ == "__main__":
    main()
