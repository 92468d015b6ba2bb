"""Jobs that leave a tensor in a reference cycle in every step, among very many Python objects."""

import gc
import time
from itertools import pairwise

import jobs
import planted
import torch

import lightning_memprof


class Record:
    def __init__(self):
        self.label = None


class Knot:
    def __init__(self):
        self.tensor, self.itself = torch.empty(1 << 18), self  # knot


def tie(age):
    """The knot outlives the young collections if its `age` is "old", as one in a busy step does."""
    knot = Knot()
    if age == "old":
        gc.collect(1)
    del knot


def fill_the_heap(count):
    gc.disable()
    records = [Record() for _ in range(count)]
    # To the oldest generation, which the collector then leaves alone until it has grown by a quarter.
    gc.collect()
    gc.enable()
    return records


def report(moments):
    """Each step's processor time. Steps do next to nothing, so the long ones are the profiler's pauses."""
    jobs.say("steps", [later - earlier for earlier, later in pairwise(moments)])


def fit(count, age, steps):
    def step():
        moments.append(time.thread_time())
        tie(age)

    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            step()
            return super().training_step(batch, batch_idx)

    model, runner = Model(), jobs.trainer()
    model.records = fill_the_heap(count)
    moments = [time.thread_time()]
    runner.fit(model, planted.loader(steps))
    report([*moments, time.thread_time()])


def script(count, age, steps):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    records = fill_the_heap(count)
    moments = [time.thread_time()]
    with lightning_memprof.record("logs"):
        for batch in planted.loader(steps):
            moments.append(time.thread_time())
            tie(age)
            model(batch).sum().backward()
            optimizer.step()
    report([*moments, time.thread_time()])
    del records
