"""A daemon thread is inside `record()`, in one endless call of torch's that allocates, while Python ends."""

import os
import sys
import threading
import time

import torch

import lightning_memprof

SPIN = """
def spin(x):
    while bool(x.sum() > 0):
        x = x + 0
    return x
"""


class LastToDie:
    """Leaves time for a crash. Then it exits, since torch's own destructors would not survive the thread."""

    def __init__(self):
        self.sleep, self.exit = time.sleep, os._exit

    def __del__(self):
        self.sleep(0.5)
        self.exit(0)


def work():
    with lightning_memprof.record(sys.argv[1]):
        spin = torch.jit.CompilationUnit(SPIN).spin
        spin(torch.zeros(4))
        working.set()
        spin(torch.ones(4))


working = threading.Event()
sys.modules["last"] = LastToDie()
threading.Thread(target=work, daemon=True).start()
assert working.wait(120)
time.sleep(0.3)
