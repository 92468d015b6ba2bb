"""Jobs in which something that the profiler needs goes wrong. tests/support/faults.c does the harm."""

import ctypes
import gc
import os
import shutil
import threading
import time
from pathlib import Path

import jobs
import planted
import torch

from lightning_memprof import _native
from lightning_memprof._drivers.optimizer_hooks import StepHooks
from lightning_memprof._probes import selfcheck
from lightning_memprof._probes.alarm import Alarm

NONE, FULL_DISK, STALLED_DISK, PANIC_IN_JOB_THREAD, PANIC_IN_OUR_THREADS = range(5)
STEPS, PAUSE = 140, 0.1
SITES = 1000


def harm(number):
    def begin():
        ctypes.c_int.in_dll(ctypes.CDLL(None), "fault").value = number

    return begin


def nvml(fault):
    return lambda: os.environ.update(FAKE_NVML=fault)


def fit(plan, pause=PAUSE, model=jobs.Leaking):
    jobs.trainer().fit(model(pause, plan), planted.loader(STEPS))


def saved_first(action):
    """Leaves the writer time to save the steps so far."""
    return lambda: (time.sleep(2), action())


def healthy():
    jobs.leak(STEPS, profiled=False)


def full_disk():
    fit({20: saved_first(harm(FULL_DISK))}, pause=0.02)


def full_disk_at_the_start():
    harm(FULL_DISK)()
    fit({}, pause=0)


def full_disk_at_the_end():
    fit({STEPS - 1: saved_first(harm(FULL_DISK))}, pause=0)


def stalled_disk_at_the_start():
    def tick():
        while True:
            jobs.say("tick", time.time())
            time.sleep(0.1)

    threading.Thread(target=tick, daemon=True).start()
    harm(STALLED_DISK)()
    fit({}, pause=0)


def stalled_disk_for_good():
    fit({5: saved_first(harm(STALLED_DISK))})


def stalled_disk_that_recovers():
    """Each step changes what `SITES` lines hold, so that rows soon pass the queue's limit."""
    grow = compile("kept.append(torch.empty(1))\n" * SITES, "sites.py", "exec")

    class Busy(jobs.Leaking):
        def on_after_backward(self):
            exec(grow, {"kept": self.kept, "torch": torch})

    def stall():
        harm(STALLED_DISK)()
        # Until the writer has taken its rows and is stuck with them.
        time.sleep(2)

    fit({5: stall, STEPS - 5: harm(NONE)}, model=Busy)


def hooks_that_do_not_come_off():
    StepHooks.remove = refuse
    fit({}, pause=0)
    say_what_is_left()


def search_that_does_not_close():
    Alarm.wait = refuse
    fit({}, pause=0)
    say_what_is_left()


def refuse(_):
    raise RuntimeError("it will not close")


def say_what_is_left():
    time.sleep(2)
    names = (task.read_text() for task in Path("/proc/self/task").glob("*/comm"))
    jobs.say("left", [*(name for name in names if name.startswith("memprof")), *map(repr, gc.callbacks)])


def deleted_folder():
    fit({20: lambda: shutil.rmtree("logs")}, pause=0)


def hung_nvml():
    fit({5: nvml("hangs-later")})


def lost_gpu():
    fit({5: nvml("lost")}, pause=0.03)


def panic_at_the_start():
    harm(PANIC_IN_JOB_THREAD)()
    fit({}, pause=0)


def panic_in_a_step():
    fit({20: saved_first(harm(PANIC_IN_JOB_THREAD))}, pause=0)


def panic_in_our_threads():
    fit({20: saved_first(harm(PANIC_IN_OUR_THREADS))}, pause=0.02)


def panic_at_the_end():
    class Model(jobs.Leaking):
        def on_fit_end(self):
            harm(PANIC_IN_JOB_THREAD)()

    fit({}, pause=0, model=Model)


def misread_frames():
    selfcheck.obstacles.cache_clear()
    _native.read_stack = lambda: [("elsewhere.py", "nothing", 1)]
    fit({}, pause=0)


def unseen_allocations():
    selfcheck.obstacles.cache_clear()
    _native.observe = lambda action: (action(), [])
    fit({}, pause=0)
