"""Jobs under a torch or a Lightning in which a private name has moved.

The libraries need their own names, so it is this package's `_internals` that is loaded with a wrong one.
"""

import importlib
import os
import re
import sys
from importlib.machinery import SourceFileLoader

import jobs
import lightning as L
import planted
import torch
from lightning.pytorch.loggers import CSVLogger
from product import QUIET

STEPS = 5


def load_afresh(name):
    for module in [each for each in sys.modules if each.startswith("lightning_memprof.")]:
        if module != "lightning_memprof._native":
            del sys.modules[module]
            vars(sys.modules["lightning_memprof"]).pop(module.partition(".")[2], None)
    setup = L.pytorch.trainer.setup
    setup._init_profiler = getattr(setup._init_profiler, "__wrapped__", setup._init_profiler)
    get_code = SourceFileLoader.get_code

    def get_moved_code(loader, module):
        if not module.startswith("lightning_memprof._internals."):
            return get_code(loader, module)
        source = re.sub(rf"\b{name}\b", f"{name}_moved", loader.get_source(module))
        return compile(source, loader.path, "exec")

    SourceFileLoader.get_code = get_moved_code
    return importlib.import_module("lightning_memprof")


def stages(**options):
    logger = CSVLogger(".")
    runner = L.Trainer(accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=1, **QUIET | options)
    runner.fit(model := planted.Tiny(), planted.loader(STEPS))
    runner.test(model, planted.loader(1), verbose=False)
    jobs.say("trained", runner.global_step)


def plain_loop():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in planted.loader(STEPS):
        model(batch).sum().backward()
        optimizer.step()


def by_name(name):
    load_afresh(name)
    stages(profiler="memlab")


def profiler(name):
    stages(profiler=load_afresh(name).MemLabProfiler())


def callback(name):
    stages(callbacks=[load_afresh(name).MemProfCallback(traffic=True)])


def record(name):
    with load_afresh(name).record() as recording:
        with recording.phase("forward"):
            plain_loop()
        recording.step()
        stages()


def run(name):
    """From where the command's `sitecustomize` takes over."""
    load_afresh(name)
    os.environ["LIGHTNING_MEMPROF_DIR"] = "."
    importlib.import_module("lightning_memprof._drivers.script.command").start()
    plain_loop()
    stages()


def without_reordering():
    load_afresh("_reorder_callbacks")
    options = QUIET | {"enable_checkpointing": True, "max_time": "00:01:00:00"}
    runner = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, profiler="memlab", **options)
    jobs.say("callbacks", [type(each).__name__ for each in runner.callbacks])
    runner.fit(planted.Tiny(), planted.loader(STEPS))
