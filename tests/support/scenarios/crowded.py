"""Jobs that could deadlock or crash a process with hooks in its allocator."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import jobs
import planted
import torch

THREADS, ALLOCATIONS, FORKS, DEPTH = 8, 1000, 20, 5000


def allocate():
    for _ in range(ALLOCATIONS):
        torch.empty(1000, dtype=torch.uint8).fill_(1)  # threads


def threads_and_forks():
    def fork():
        for _ in range(FORKS // 2):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                planted.spike(500)
                model.kept.clear()
                gc.collect()
                os._exit(7)
            jobs.say("child", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def busy():
        while not forked.is_set():
            torch.ones(4096).sin().cos()

    def crowd():
        noise = [threading.Thread(target=target) for target in [allocate] * THREADS + [busy] * 2]
        forkers = [threading.Thread(target=fork) for _ in range(2)]
        for thread in noise + forkers:
            thread.start()
        for thread in forkers:
            thread.join()
        forked.set()
        for thread in noise:
            thread.join()

    forked, model = threading.Event(), jobs.Leaking(plan={2: crowd})
    jobs.trainer().fit(model, planted.loader(4))


def child_that_exits_normally():
    """The child leaves through the fit, with its exception hooks, and the interpreter's shutdown."""

    def fork():
        if (pid := os.fork()) == 0:
            sys.exit(7)
        jobs.say("child", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    jobs.trainer().fit(jobs.Leaking(plan={2: fork}), planted.loader(4))


def descend(depth):
    if depth:
        return descend(depth - 1)  # descends
    return torch.empty(64 << 20, dtype=torch.uint8)  # bottom


def recursion():
    sys.setrecursionlimit(2 * DEPTH)
    jobs.trainer().fit(jobs.Leaking(plan={2: lambda: descend(DEPTH)}), planted.loader(4))


def twenty_fits():
    def held():
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        return sum(name.startswith("memprof") for name in names), len(list(Path("/proc/self/fd").iterdir()))

    for steps in range(1, 21):
        jobs.leak(steps)
        if steps in (1, 20):
            time.sleep(0.5)
            jobs.say("held", [*held(), len(gc.callbacks)])


class FreedLate:
    def __init__(self):
        self.empty, self.kept = torch.empty, torch.ones(1000)

    def __del__(self):
        self.empty(1000)


def shutdown_while_recording():
    """The fit is on a daemon thread, so the interpreter shuts down around an open recording."""
    global late
    late, stuck = FreedLate(), threading.Event()
    atexit.register(planted.spike, 1)
    model = jobs.Leaking(plan={9: lambda: (stuck.set(), time.sleep(600))})
    threading.Thread(target=jobs.trainer().fit, args=(model, planted.loader(20)), daemon=True).start()
    stuck.wait()


def sharded(version, profiled):
    import sharded
    from torch.distributed.fsdp import FullyShardedDataParallel

    class Wrapped(sharded.Model):
        def configure_model(self):
            layers = (FullyShardedDataParallel(layer, device_id=self.device) for layer in self.net)
            self.net = FullyShardedDataParallel(torch.nn.Sequential(*layers), device_id=self.device)

    torch.manual_seed(0)
    model, options = {1: Wrapped, 2: sharded.Model}[version](), {"strategy": sharded.ProcessesOnly()}
    runner = jobs.trainer(profiled=False, profiler="memlab" if profiled else None, **options)
    runner.fit(model, torch.utils.data.DataLoader(torch.randn(6, 512)))
    jobs.say("weights", jobs.digest(model))
