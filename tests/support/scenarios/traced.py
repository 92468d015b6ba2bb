"""Leaking jobs that would notice a line tracer or a search that was not invisible."""

import collections
import sys
import time
import tracemalloc
import weakref

import hoarding
import jobs
import planted
import torch
from hoarding import STEPS, Hoarder, filled, habit, resident
from product import MIB

import lightning_memprof


def beside(tool):
    """Says what another tool saw of a leaking job, which is traced and searched meanwhile."""
    lines = collections.Counter()

    def trace(frame, event, _):
        if event == "line":
            lines[frame.f_lineno] += 1
        return trace if frame.f_code is Hoarder.arrays.__code__ else None

    if tool == "tracer":
        sys.settrace(trace)
        habit("arrays", True)
        jobs.say("seen", [sys.gettrace() is trace, sorted(lines.values())])
    elif tool == "coverage":
        import coverage

        measure = coverage.Coverage(data_file=None, include=[hoarding.__file__])
        measure.start()
        habit("arrays", True)
        resident()
        measure.stop()
        jobs.say("seen", measure.get_data().lines(hoarding.__file__))
    else:
        tracemalloc.start()
        habit("arrays", True)
        jobs.say("seen", [tracemalloc.is_tracing(), tracemalloc.get_traced_memory()[1] // MIB])


def rebinding():
    """Replaces its list in every step, and says if the old one outlives the next line."""

    class Scores(list):
        pass

    class Model(Hoarder):
        def moves(self, step):
            self.kept.append(filled())
            self.kept, old = Scores(self.kept), weakref.ref(self.kept)
            time.sleep(0)
            jobs.say("outlived", old() is not None)

    model = Model("moves", True)
    model.kept = Scores()
    jobs.trainer().fit(model, planted.loader(STEPS))


def compiled():
    """The leak is between two graphs of a compiled step."""
    graphs = []

    class Model(Hoarder):
        def training_step(self, batch, batch_idx):
            hidden = self.layer(batch).sin()
            self.hoard()
            return hidden.cos().sum()

        @torch.compiler.disable
        def hoard(self):
            self.kept.append(filled())  # compiled
            jobs.say("graphs", len(graphs))

    model = Model("nothing", True)
    model.training_step = torch.compile(
        model.training_step, backend=lambda graph, _: graphs.append(1) or graph
    )
    jobs.trainer().fit(model, planted.loader(STEPS))


def enlarge(model):
    """NumPy refuses this if anything else refers to the array."""
    model.scores.resize(len(model.scores) + MIB)
    model.scores[-MIB:] = 1


def resizing(where):
    """It grows an array in place, and leaks beside that, so that it is searched and traced."""

    class Model(Hoarder):
        def helper(self, step):
            enlarge(self)
            self.kept.append(filled())  # resizing

        def step(self, step):
            self.scores.resize(len(self.scores) + MIB)
            self.scores[-MIB:] = 1

    model = Model(where, True)
    model.scores = filled(0)
    if where != "loop":
        jobs.trainer().fit(model, planted.loader(STEPS))
    else:
        optimizer, scores = model.configure_optimizers(), filled(0)
        with lightning_memprof.record("logs"):
            for batch in planted.loader(STEPS):
                scores.resize(len(scores) + MIB)
                scores[-MIB:] = 1
                model.layer(batch).sum().backward()
                optimizer.step()
        model.scores = scores
    jobs.say("mebibytes", len(model.scores) // MIB)


def read_locals():
    """Says whether a tensor outlived its variable, in a loop whose frame something has inspected."""
    layer, kept, outlived = torch.nn.Linear(8, 8), [], []
    optimizer = torch.optim.SGD(layer.parameters())
    len(sys._getframe().f_locals)
    with lightning_memprof.record("logs"):
        for _ in range(STEPS):
            kept.append(filled())  # read_locals
            output = layer(torch.ones(8))
            output.sum().backward()
            optimizer.step()
            reference = weakref.ref(output)
            del output
            outlived.append(reference() is not None)
    jobs.say("outlived", any(outlived))
