"""Imports Lightning once, and forks a job for each line of its input. tests/support/forked.py drives it."""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import tempfile

import lightning as L
import planted
from product import QUIET

from lightning_memprof._drivers.lightning import driver  # noqa: F401
from lightning_memprof._probes import selfcheck


def serve():
    """Returns in each new job, with its order, and in the nursery itself when its input ends."""
    running = set()
    for line in sys.stdin:
        order = json.loads(line)
        if "poll" in order:
            ended, status = os.waitpid(order["poll"], os.WNOHANG)
            running.discard(ended)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None), flush=True)
        elif pid := os.fork():
            os.setpgid(pid, pid)
            running.add(pid)
            print(pid, flush=True)
        else:
            return order
    for pid in running:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    # A first fit imports much more, and patching torch takes a second in a debug build.
    L.Trainer(accelerator="cpu", max_epochs=1, logger=False, **QUIET).fit(planted.Tiny(), planted.loader(1))
    selfcheck.obstacles()
    gc.freeze()
    order = serve()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(order["folder"])
    os.environ.update(order["env"])
    tempfile.tempdir = None
    for descriptor, name in enumerate([os.devnull, "stdout", "stderr"]):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
    module, function = order["function"].split(".")
    getattr(importlib.import_module(module), function)(*order["arguments"])
