"""LineProfiler beside other tracers, threads, forks, torch.compile and a recording."""

import multiprocessing
import sys
import threading

import coverage
import planted
import pytest
import torch
from line_figures import NET, column, nets, on_cpu, peaks, straight, take
from product import MIB, assert_peak_adds_up, device, merge, row_at
from torch._dynamo.utils import counters

pytestmark = pytest.mark.usefixtures("no_garbage_is_released_meanwhile")


def test_coverage_sees_the_same_lines():
    file = straight.__code__.co_filename

    def lines_seen(profiler):
        measure = coverage.Coverage(data_file=None, include=[file], branch=True, config_file=False)
        with measure.collect():
            before = sys.gettrace()
            profiler.enable()
            straight()
            profiler.disable()
            assert sys.gettrace() is before
            take(1)
        return sorted(measure.get_data().arcs(file))

    profiler = on_cpu(straight)
    assert lines_seen(profiler) == lines_seen(on_cpu()) != []
    assert peaks(profiler, straight) == [0, 4, 4, 20, 6, 6, 2]
    assert "missing" not in str(profiler.display())


@pytest.mark.skipif(hasattr(sys, "monitoring"), reason="nothing can displace a sys.monitoring tool")
def test_being_displaced_is_reported_and_the_newcomer_stays():
    def newcomer(*_):
        return None

    before = sys.gettrace()
    with on_cpu(straight) as profiler:
        sys.settrace(newcomer)
    after = sys.gettrace()
    sys.settrace(before)
    assert after is newcomer
    assert "Calls may be missing: a debugger, another tracer" in str(profiler.display())


def test_a_profiler_on_each_thread():
    def run():
        with on_cpu(straight) as profiler:
            straight()
        found.append(peaks(profiler, straight))

    found = []
    with on_cpu(take):
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    assert found == [[0, 4, 4, 20, 6, 6, 2]]


def test_a_forked_child_measures_its_own_memory():
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with on_cpu(straight) as profiler:
        child = context.Process(target=lambda: results.put((straight()[1], peaks(profiler, straight))))
        child.start()
        child.join()
    assert child.exitcode == 0
    assert results.get() == (1, [0, 4, 4, 20, 6, 6, 2])


def test_a_compiled_callee_is_neither_broken_up_nor_missed():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda tensor: tensor.repeat(4), backend=backend, fullgraph=True)

    def call(tensor):
        return compiled(tensor)

    with on_cpu(call) as profiler:
        call(take(1))
        call(take(1))
    assert (len(graphs), nets(profiler, call)) == (1, [0, 8])


def test_torch_compile_leaves_the_profiler_alone_between_graphs():
    @torch.compiler.disable(recursive=False)
    def eager(tensor):
        return tensor.repeat(4)

    def step(tensor):
        return eager(tensor + 1) + 1

    def frames_compiled(profiler):
        torch.compiler.reset()
        counters.clear()
        with profiler:
            torch.compile(step, backend="eager")(take(1))
        return dict(counters["frames"])

    profiler = on_cpu(eager, step)
    assert frames_compiled(profiler) == frames_compiled(on_cpu()) != {}
    assert nets(profiler, eager) == [0, 4]
    assert f"No call of {step.__qualname__} was seen. Lines that torch.compile" in str(profiler.display())


def test_under_a_recording_it_knows_what_autograd_saved_before_it_began(tmp_path):
    def release(losses):
        losses.clear()

    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            losses = [torch.nn.functional.dropout(self.layer.bias[0].expand(MIB)).sum()]
            with profiler:
                release(losses)

    profiler = on_cpu(release)
    planted.trainer(tmp_path).fit(Model(), planted.loader(1))
    mask, loss = 4 * MIB, 4
    assert column(profiler, release, NET) == [0, -mask - loss]


def test_a_modules_methods_while_the_callback_records(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(torch.empty(2 * MIB, dtype=torch.uint8))  # kept
            take(16)
            return self.layer(batch).sum()

    model = Model()
    with on_cpu(model.training_step) as profiler:
        planted.trainer(tmp_path).fit(model, planted.loader(4))
    assert nets(profiler, model.training_step)[:3] == [0, 8, 0]
    assert peaks(profiler, model.training_step)[:3] == [0, 2, 18]
    recorded = device(merge(tmp_path))
    assert_peak_adds_up(recorded["peak"])
    assert row_at(recorded["lines"], __file__, "kept")["net_bytes"] == 8 * MIB
