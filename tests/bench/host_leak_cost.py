"""Times the search for memory that is no tensor, in a healthy job and in jobs that leak.

    python tests/bench/host_leak_cost.py

It counts the thread's processor time inside the search, and the whole of every traced stretch. So it is an
upper bound, and the noise of two separate runs does not hide it.
"""

import ctypes
import multiprocessing
import tempfile
import time

import lightning as L
import numpy as np
import torch

from lightning_memprof import MemProfCallback
from lightning_memprof._probes.outside.rank import OutsideSearches
from lightning_memprof._probes.outside.window import Window

STEPS, EACH = 10_000, 64 << 10
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p
HABITS = {
    "healthy": lambda model: None,
    "a list of arrays": lambda model: model.kept.append(np.ones(EACH, np.uint8)),
    "malloc": lambda model: ctypes.memset(LIBC.malloc(EACH), 1, EACH),
}


class Model(L.LightningModule):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.kept = habit, []
        self.net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))

    def training_step(self, batch, batch_idx):
        HABITS[self.habit](self)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def measure(habit):
    pauses, traced_since = [], []

    def timed(method):
        def wrapper(*args, **kwargs):
            started = traced_since.pop() if traced_since else time.thread_time()
            method(*args, **kwargs)
            pauses.append(time.thread_time() - started)
            traced_since.extend([time.thread_time()] * (Window.open is not None))

        return wrapper

    OutsideSearches.tick, OutsideSearches.finish = timed(OutsideSearches.tick), timed(OutsideSearches.finish)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [MemProfCallback(folder)]
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=callbacks, **quiet)
        started = time.thread_time()
        trainer.fit(Model(habit), torch.utils.data.DataLoader(torch.ones(1, 256).expand(STEPS * 32, -1), 32))
        whole = time.thread_time() - started
    print(
        f"{habit}: {whole / STEPS * 1e3:.1f} ms a step, {sum(pauses) / whole:.2%} in the search, "
        f"{np.median(pauses) * 1e6:.0f} us in most steps, {max(pauses):.2f} s at the longest"
    )


if __name__ == "__main__":
    for name in HABITS:
        process = multiprocessing.get_context("fork").Process(target=measure, args=(name,))
        process.start()
        process.join()
