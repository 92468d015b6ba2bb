"""Jobs that fill their limit on memory with small tensors, catch the error, and go on."""

import re
import resource
import threading
import time
from pathlib import Path

import jobs
import planted
import torch
from product import MIB

import lightning_memprof

USES = {"RLIMIT_AS": "VmSize", "RLIMIT_DATA": "VmData"}
STEPS = 6
# Longer than the pause between two flushes, and between two samples of the host.
HOLD_S = 1.5


def used(name="RLIMIT_AS"):
    (kibibytes,) = re.findall(rf"{USES[name]}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def limit(name, mebibytes):
    """The hard limit too, as `ulimit` sets it."""
    most = used(name) + int(mebibytes * MIB)
    resource.setrlimit(getattr(resource, name), (most, most))


def fill(slots):
    """Into a list that is long enough, so that what fails is a tensor."""
    for index in range(len(slots)):
        slots[index] = torch.empty(4096, dtype=torch.uint8)


def slots_for(mebibytes):
    # Some more, since the C library has set address space aside for each thread.
    return [None] * (256 * (int(mebibytes) + 400))


def in_a_step(name, mebibytes):
    def run_out():
        slots = slots_for(mebibytes)
        limit(name, mebibytes)
        try:
            fill(slots)
        except (RuntimeError, MemoryError):
            time.sleep(HOLD_S)
            slots.clear()
            jobs.say("caught")

    jobs.trainer().fit(jobs.Leaking(plan={3: run_out}), planted.loader(STEPS))


def around_the_fit(name, mebibytes):
    """The recording ends, and its summary is made, while memory is still full."""
    slots = slots_for(mebibytes)
    model = jobs.Leaking(plan={3: lambda: (limit(name, mebibytes), fill(slots))})
    try:
        jobs.trainer().fit(model, planted.loader(STEPS))
    except (RuntimeError, MemoryError):
        slots.clear()
        jobs.say("caught")


def long_step():
    """Its trace takes more memory to read than the reserve holds."""
    for _ in range(50_000):
        torch.empty(1)


def with_a_long_trace():
    """The trace is on disk by the time that memory is full."""
    slots, callback = slots_for(20), lightning_memprof.MemProfCallback("logs")
    plan = {0: long_step, 2: callback.report, 3: lambda: (limit("RLIMIT_DATA", 20), fill(slots))}
    try:
        jobs.trainer(profiled=False, callbacks=[callback]).fit(jobs.Leaking(plan=plan), planted.loader(STEPS))
    except (RuntimeError, MemoryError):
        slots.clear()
        jobs.say("caught")


def keeps_reports():
    """They take about 60 MiB."""
    with lightning_memprof.record("logs") as recording:
        long_step()
        recording.step()
    tables = lightning_memprof.load("logs").tables
    kept = [tables["traces"] for _ in range(8)]
    before = used("RLIMIT_DATA")
    with lightning_memprof.record("later"):
        jobs.say("grown", used("RLIMIT_DATA") - before)
    return kept


def from_the_start(name, mebibytes):
    """There is room for the job, and perhaps not for a recording."""
    runner, model = jobs.trainer(), planted.Tiny()
    limit(name, mebibytes)
    runner.fit(model, planted.loader(STEPS))
    jobs.say("trained", runner.global_step)


def no_more_threads():
    """Python cannot start one once the leak is worth an alarm."""
    model = jobs.Leaking(plan={0: lambda: threading.stack_size(1 << 60)})
    jobs.trainer().fit(model, planted.loader(20))
