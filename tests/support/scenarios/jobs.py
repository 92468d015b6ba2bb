"""Jobs that leak at a known rate and say how far they are, for tests that end them or their disk."""

import hashlib
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import fsspec
import lightning as L
import planted
import torch
from product import MIB, QUIET

from lightning_memprof import MemProfCallback


def say(word, value=None):
    os.write(1, f"{word} {json.dumps(value)}\n".encode())


def digest(model):
    parts = [getattr(weight, "to_local", weight.detach)() for weight in model.parameters()]
    return hashlib.sha256(b"".join(part.detach().numpy().tobytes() for part in parts)).hexdigest()


class Telling(logging.Handler):
    def emit(self, record):
        say("warning", [time.time(), record.getMessage()])


logging.getLogger("lightning_memprof").addHandler(Telling())
fsspec.register_implementation("bucket", "folder_store.FolderStore", clobber=True)


class Leaking(planted.Tiny):
    """Keeps 4 MiB a step on rank 0, and 8 MiB on rank 1. `plan` maps a step to what to do in it."""

    def __init__(self, pause=0.0, plan=None):
        torch.manual_seed(0)
        super().__init__()
        self.pause, self.plan = pause, plan or {}

    def setup(self, stage):
        say("began", stage)

    def training_step(self, batch, batch_idx):
        self.kept.append(torch.empty((self.global_rank + 1) * 4 * MIB, dtype=torch.uint8))  # leak
        self.plan.get(batch_idx, lambda: None)()
        time.sleep(self.pause)
        return self.layer(batch).sin().sum()

    def on_train_batch_end(self, *args):
        say("step", time.time())

    def on_train_end(self):
        say("weights", digest(self))


def trainer(dirpath="logs", profiled=True, **options):
    if count := int(os.environ.get("WORLD_SIZE", 0)):
        options = {"num_nodes": count, "strategy": "ddp", "use_distributed_sampler": False} | options
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "logger": False}
    callbacks = [*options.pop("callbacks", ()), *([MemProfCallback(dirpath)] if profiled else [])]
    return L.Trainer(callbacks=callbacks, **QUIET | defaults | options)


def leak(steps, pause=0.0, dirpath="logs", profiled=True):
    trainer(dirpath, profiled).fit(Leaking(pause), planted.loader(steps))


def stages(steps, pause, tests):
    """A fit and then short stages, so that much of the time goes to opening and sealing files."""
    runner, model = trainer(), Leaking(pause)
    say("ready")
    runner.fit(model, planted.loader(steps))
    for _ in range(tests):
        runner.test(model, planted.loader(1), verbose=False)


def crash_or_hang(step):
    """Rank 1 dies without a word. Rank 0 waits for ever, as it would in a collective on a GPU."""

    def stop():
        say("stopping", time.time())
        if model.global_rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600)

    model = Leaking(0.1, {step: stop})
    trainer().fit(model, planted.loader(100))


def uneven():
    """Rank 1 has more test batches, which no collective evens out."""
    trainer().test(Leaking(), planted.loader(3 + 4 * int(os.environ["NODE_RANK"])), verbose=False)


def forked_stages(url):
    runner = trainer(
        None, devices=2, strategy="ddp_fork", default_root_dir=url, use_distributed_sampler=False
    )
    runner.fit(model := Leaking(), planted.loader(8))
    runner.test(model, planted.loader(4), verbose=False)


def torchrun(arguments, dirpath, *more):
    """Its workers are forked rather than started afresh, which saves their imports."""
    from torch.distributed import run

    run.main([*arguments, "--start-method=fork", "--run-path", __file__, dirpath, *more])


def fails_once(dirpath):
    """In the first attempt rank 1 dies, and rank 0 hangs as it would under NCCL."""
    mark = Path(f"{dirpath}.died")
    is_first = not mark.exists()

    def fail():
        if os.environ["RANK"] == "1":
            mark.touch()
            os._exit(1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(600)

    say("restarts", os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    trainer(dirpath).fit(Leaking(plan={2: fail} if is_first else {}), planted.loader(12))


if __name__ == "__main__":
    fails_once(sys.argv[1]) if sys.argv[2:] else leak(12, dirpath=sys.argv[1])
