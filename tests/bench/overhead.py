"""Step time with a profiler over step time without one.

    python tests/bench/overhead.py [--rounds 3] [--turns N] [--peers] [--without PEER] [--json FILE]
                                   [WORKLOAD...]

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
import signal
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

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import workloads
from product import QUIET, device, merge

from lightning_memprof import MemProfCallback

WARM_UP = 10
LONGEST_TURN_S = 0.8
PATIENCE_S = 60
# `at_once` is how many processes fit on an 80 GB card.
Plan = collections.namedtuple("Plan", "steps_a_turn turns at_once")
PLANS = {
    "resnet50": Plan(5, 8, 7),
    "gpt2": Plan(5, 4, 3),
    "small-transformer": Plan(20, 10, 7),
    "cpu-transformer": Plan(5, 20, 7),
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
    """Times the turns, and then ends the process: some profilers take minutes over their summary."""

    def __init__(self, plan, warm, own_turn, next_turn, results):
        (self.steps, self.turns, _), self.warm, self.results = plan, warm, results
        self.own_turn, self.next_turn = own_turn, next_turn
        self.seconds, self.timed, self.began = 0.0, 0, None

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        done = batch_idx + 1 - WARM_UP
        if done < 0 or (
            done > 0 and done - self.timed < self.steps and time.perf_counter() < self.began + LONGEST_TURN_S
        ):
            return
        if model.on_gpu:
            torch.cuda.synchronize()
        if done == 0:
            self.warm.wait()
        else:
            self.seconds += time.perf_counter() - self.began
            self.timed, self.turns = done, self.turns - 1
            self.next_turn.release()
        self.own_turn.acquire()
        if self.turns == 0:
            self.next_turn.release()
            self.results.send((self.seconds / done, torch.cuda.get_device_name() if model.on_gpu else "CPU"))
            os._exit(0)
        self.began = time.perf_counter()


def train(name, profiler, watch, folder):
    folder.mkdir()
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    on_gpu, steps = name != "cpu-transformer", WARM_UP + PLANS[name].steps_a_turn * PLANS[name].turns
    torch.manual_seed(0)
    model = workloads.BY_NAME[name if on_gpu else "small-transformer"]()
    batch = {key: tensor.pin_memory() if on_gpu else tensor for key, tensor in model.make_batch().items()}
    torch.set_num_threads(1)
    options = {"accelerator": "cuda", "precision": "bf16-mixed"} if on_gpu else {"accelerator": "cpu"}
    options |= QUIET | PROFILERS[profiler](folder)
    options["callbacks"] = [watch, *options.get("callbacks", ())]
    trainer = L.Trainer(max_steps=steps, devices=1, logger=CSVLogger(folder), **options)
    # Jobs that are still filling the card would look like growth outside torch, and set off a search for it.
    while profiler == OURS and watch.warm.n_waiting < watch.warm.parties - 1:
        time.sleep(0.05)
    trainer.fit(model, workloads.repeat(batch, steps))


def one_round(name, profilers):
    """Each one's step time, and the hardware."""
    fork = multiprocessing.get_context("fork")
    turns, running, times = [fork.Semaphore(index == 0) for index in range(len(profilers))], {}, {}
    warm = fork.Barrier(len(profilers))
    with contextlib.ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for profiler, own_turn, next_turn in zip(profilers, turns, [*turns[1:], turns[0]], strict=True):
            ours, theirs = fork.Pipe()
            watch = Stopwatch(PLANS[name], warm, own_turn, next_turn, theirs)
            process = fork.Process(target=train, args=(name, profiler, watch, root / profiler))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            running[ours] = profiler
        while running:
            ready = multiprocessing.connection.wait(running, PLANS[name].turns * len(profilers) + PATIENCE_S)
            if not ready:
                sys.exit(f"These jobs hang: {', '.join(running.values())}")
            for pipe in ready:
                profiler = running.pop(pipe)
                try:
                    times[profiler], hardware = pipe.recv()
                except EOFError:
                    sys.exit(f"The job with {profiler} died:\n{(root / profiler / 'stderr').read_text()}")
        if OURS in profilers:
            assert "lightning-memprof stopped" not in (root / OURS / "stderr").read_text()
            assert device(merge(root / OURS))["source"] == "tap"
    return times, hardware


def compare(name, profilers, rounds):
    """The median ratio of each."""
    order, results = collections.deque([BASELINE, *profilers]), []
    for _ in range(rounds):
        times, hardware = one_round(name, list(order))
        results.append(times)
        order.rotate()
        print({name: round(seconds * 1e3, 2) for name, seconds in times.items()}, file=sys.stderr, flush=True)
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
    parser.add_argument("--turns", type=int, help="in a round: more average out a noisy host")
    parser.add_argument("--peers", action="store_true", help="time other profilers too")
    parser.add_argument("--without", action="append", default=[], choices=PROFILERS, help="leave a peer out")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    # Lightning makes the jobs ignore this signal, so `timeout` would leave them waiting for their turns.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # Imported before forking, so that each run does not pay for them.
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    results = {}
    for name in arguments.workloads:
        PLANS[name] = PLANS[name]._replace(turns=arguments.turns or PLANS[name].turns)
        peers = ["no profiler", "DeviceStatsMonitor", "PyTorchProfiler"]
        if name != "cpu-transformer":
            peers += ["_record_memory_history", *filter(importlib.util.find_spec, ["pytorch_memlab"])]
        peers = [peer for peer in peers if peer not in arguments.without]
        profilers, at_once = [OURS, *(peers if arguments.peers else ())], PLANS[name].at_once - 1
        medians = {}
        for first in range(0, len(profilers), at_once):
            medians |= compare(name, profilers[first : first + at_once], arguments.rounds)
        results[name] = medians[OURS]
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
