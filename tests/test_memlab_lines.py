"""LineProfiler against planted sizes. A figure is taken from the level at which the function was entered."""

import asyncio
import copy
import functools
import gc
import io
import multiprocessing
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import coverage
import planted
import pytest
import torch
from product import MIB, assert_peak_adds_up, device, line_of, merge, row_at
from torch._dynamo.utils import counters

from lightning_memprof import _selfcheck
from lightning_memprof.memlab import LineProfiler, _targets

PEAK, NET = "active_bytes.all.peak", "net_bytes"


@pytest.fixture(autouse=True)
def no_garbage_is_released_meanwhile():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def take(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8)


def on_cpu(*functions, **options):
    return LineProfiler(*functions, target_gpu="cpu", **options)


def column(profiler, function, name):
    return [row[name] for row in profiler.display(function, [name]).rows]


def peaks(profiler, function, floor=None):
    """In MiB above the floor."""
    figures = column(profiler, function, PEAK)
    return [(figure - (figures[0] if floor is None else floor)) / MIB for figure in figures]


def nets(profiler, function):
    return [figure / MIB for figure in column(profiler, function, NET)]


def straight():
    first = take(4)
    count = 1
    take(16)
    second = take(2)
    del first
    return second, count


def test_each_line_has_its_peak_and_its_net_change():
    with on_cpu(straight) as profiler:
        straight()
    assert peaks(profiler, straight) == [0, 4, 4, 20, 6, 6, 2]
    assert nets(profiler, straight) == [0, 4, 0, 0, 2, -4, 0]
    assert column(profiler, straight, "allocated_bytes.all.peak") == column(profiler, straight, PEAK)
    assert column(profiler, straight, "allocated_bytes.all.allocated") == [
        0,
        4 * MIB,
        0,
        16 * MIB,
        2 * MIB,
        0,
        0,
    ]
    assert column(profiler, straight, "allocation.all.freed") == [0, 0, 0, 1, 0, 1, 0]


def test_a_loop_keeps_its_highest_peak_and_sums_its_net_change():
    def grow(kept):
        for size in (1, 8, 2):
            kept.append(take(size))
        if not kept:
            take(64)

    with on_cpu(grow) as profiler:
        grow([])
        grow([])
    assert peaks(profiler, grow) == [0, 11, 11, 11]
    assert nets(profiler, grow) == [0, 0, 22, 0]
    assert column(profiler, grow, "hits") == [2, 8, 6, 2]


def test_a_callers_line_includes_a_profiled_callee():
    def outer():
        held = take(1)
        result = straight()
        return held, result

    with on_cpu(outer, straight) as profiler:
        outer()
    assert peaks(profiler, outer) == [0, 1, 21, 3]
    assert nets(profiler, outer) == [0, 1, 2, 0]
    assert peaks(profiler, straight, column(profiler, outer, PEAK)[0]) == [1, 5, 5, 21, 7, 7, 3]


def test_recursion_counts_no_byte_twice():
    def descend(depth):
        held = [take(1)]
        if depth:
            held += descend(depth - 1)
        return held

    with on_cpu(descend) as profiler:
        descend(3)
    assert nets(profiler, descend) == [0, 4, 0, 3, 0]
    assert peaks(profiler, descend) == [0, 1, 1, 1, 1]


def test_a_paused_generator_or_coroutine_is_not_charged_for_others():
    def produce():
        yield take(1)
        yield take(2)

    async def wait():
        await asyncio.sleep(0)
        take(1)

    async def spike():
        take(32)

    async def both():
        await asyncio.gather(wait(), spike())

    with on_cpu(produce, wait) as profiler:
        asyncio.run(both())
        kept = []
        for each in produce():
            kept.append(each)
            take(32)
    assert peaks(profiler, produce) == [0, 1, 3]
    assert nets(profiler, produce) == [0, 1, 2]
    assert peaks(profiler, wait) == [0, 0, 1]


def test_a_line_that_raises_is_measured_and_ends_there():
    def fail():
        held = take(1)
        raise ValueError(take(8).numel(), held.numel())

    with on_cpu(fail) as profiler:
        with pytest.raises(ValueError, match=str(8 * MIB)):
            fail()
        take(32)
    assert peaks(profiler, fail) == [0, 1, 9]


def test_work_on_another_thread_reaches_the_line_that_waits():
    """As backward's does on a GPU."""

    def wait(pool):
        return pool.submit(straight).result()

    with ThreadPoolExecutor(1) as pool, on_cpu(wait) as profiler:
        wait(pool)
    assert (peaks(profiler, wait), nets(profiler, wait)) == ([0, 20], [0, 2])


def test_releasing_a_tensor_that_is_older_than_the_profiler_counts():
    def release(tensors):
        tensors.clear()

    older = [take(4)]
    with on_cpu(release) as profiler:
        release(older)
    assert nets(profiler, release) == [0, -4]


def test_a_peak_that_the_tap_does_not_see_is_a_bound_unless_it_was_named_in_time():
    def churn():
        [take(1) for _ in range(5)]
        take(1), take(1), take(1).numel() + take(1).numel()

    name = "allocation.all.peak"
    with on_cpu(churn) as late:
        churn()
    with on_cpu(churn, columns=[name]) as early:
        churn()
    start, *rest = column(early, churn, name)
    assert rest == [start + 5, start + 3]
    assert column(late, churn, name) == [start, start + 5, None]
    text = str(late.display(columns=[name]))
    assert f">={start} " in text
    assert f"for {name} to be exact, name it in the profiler's columns" in text


def test_two_profilers_can_overlap():
    first, second = on_cpu(straight), on_cpu(straight, columns="allocation.all.peak")
    first.enable()
    second.enable()
    straight()
    first.disable()
    straight()
    second.disable()
    straight()
    assert (first.enabled, column(first, straight, "hits"), column(second, straight, "hits")) == (
        False,
        [1] * 7,
        [2] * 7,
    )
    assert peaks(first, straight) == peaks(second, straight) == [0, 4, 4, 20, 6, 6, 2]


def test_functions_can_be_added_while_it_runs_and_cleared():
    with on_cpu() as profiler:
        straight()
        profiler.add_function(straight)
        straight()
        assert column(profiler, straight, "hits") == [1] * 7
        profiler.clear()
        straight()
    assert str(profiler.display()) == "No data collected\n"


def test_a_method_a_partial_and_a_decorated_function_stand_for_the_function_inside():
    class Net(torch.nn.Module):
        @torch.no_grad()
        def forward(self, size):
            take(size)

    net = Net()
    for function in (net.forward, Net.forward, functools.partial(net.forward, 1)):
        with on_cpu(function) as profiler:
            net(3)
        assert peaks(profiler, function) == peaks(profiler, Net.forward.__qualname__) == [0, 3]


def test_it_keeps_no_tensor_alive():
    def make():
        tensor = take(1)

        def closure():
            local = tensor + 1
            return weakref.ref(local), weakref.ref(tensor)

        return closure

    closure = make()
    with on_cpu(closure) as profiler:
        references = closure()
        del closure
        assert [reference() for reference in references] == [None, None]
    assert len(profiler.display().rows) == 3


def test_coverage_sees_the_same_lines():
    def lines_seen(profiler):
        measure = coverage.Coverage(data_file=None, include=[__file__], branch=True, config_file=False)
        with measure.collect():
            before = sys.gettrace()
            profiler.enable()
            straight()
            profiler.disable()
            assert sys.gettrace() is before
            take(1)
        return sorted(measure.get_data().arcs(__file__))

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


def test_a_copy_has_the_functions_and_not_the_figures():
    with on_cpu(straight) as profiler:
        straight()
    for other in (copy.deepcopy(profiler), pickle.loads(pickle.dumps(profiler))):
        with other:
            straight()
        assert column(other, straight, "hits") == [1] * 7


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


def test_the_text_has_pytorch_memlabs_layout():
    def work():  # work
        # No figures here.
        kept = take(4)
        del kept

    with on_cpu(work) as profiler:
        work()
    stream, first = io.StringIO(), line_of(__file__, "work")
    profiler.print_stats(
        columns=["allocated_bytes.all.allocated", "reserved_bytes.all.peak", NET], stream=stream
    )
    assert stream.getvalue().splitlines() == [
        f"## {work.__qualname__}",
        "",
        "allocated_bytes reserved_bytes net_bytes line  code",
        "            all            all",
        "      allocated           peak",
        f"          0.00B              -     0.00B  {first}      def work():  # work ".rstrip(),
        f"                                          {first + 1}          # No figures here.",
        f"          4.00M              -    +4.00M  {first + 2}          kept = take(4)",
        f"          0.00B              -    -4.00M  {first + 3}          del kept",
        "",
        "1 call, measured on cpu.",
        "No reserved_bytes.all.peak: the CPU has no such figure.",
    ]


def test_source_stays_text(tmp_path):
    script, names = tmp_path / "script.py", {}
    script.write_text("def work():\n    return '<script>&\x1b[2J'\n")
    exec(compile(script.read_text(), script, "exec"), names)
    with on_cpu(names["work"]) as profiler:
        names["work"]()
    script.write_text("edited later\n")
    assert "return '<script>&\\x1b[2J'" in str(profiler.display())
    assert "&lt;script&gt;&amp;\\x1b[2J" in profiler.display()._repr_html_()


def test_a_function_without_source_still_has_figures():
    names = {"take": take}
    exec("def work():\n    take(3)", names)
    with on_cpu(names["work"]) as profiler:
        names["work"]()
    assert peaks(profiler, "work") == [0, 3]


def test_bad_input_is_explained():
    with pytest.raises(ValueError, match=r"'active_bytes\.peak' is not a column"):
        on_cpu(straight).display(columns=["active_bytes.peak"])
    with pytest.raises(ValueError, match=r"is not being profiled\. These are: straight"):
        on_cpu(straight).display(take)
    with pytest.raises(ValueError, match="there is no GPU 99"):
        LineProfiler(target_gpu=99)
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        LineProfiler(target_gpu="gpu")
    with pytest.raises(ValueError, match="not on meta"):
        LineProfiler(target_gpu="meta")
    with pytest.raises(TypeError, match="not None"):
        LineProfiler(target_gpu=None)
    with pytest.warns(UserWarning, match="is not a Python function"):
        on_cpu(torch.relu)


def test_without_the_tap_the_cpu_has_no_figures_and_says_why(monkeypatch):
    monkeypatch.setattr(
        _selfcheck, "obstacles", lambda: _selfcheck.Obstacles("it is missing", None, None, None)
    )
    with on_cpu(straight) as profiler:
        straight()
    assert column(profiler, straight, PEAK) == column(profiler, straight, NET) == [None] * 7
    assert "net_bytes: it is missing." in str(profiler.display())


@pytest.mark.expects_fault
def test_a_fault_of_ours_stops_the_profiler_and_not_the_job(monkeypatch, caplog):
    monkeypatch.setattr(_targets.Gauge, "read", lambda _: 1 / 0)
    with on_cpu(straight) as profiler:
        assert straight()[1] == straight()[1] == 1
    assert caplog.text.count("division by zero") == 1
    assert "Calls may be missing: the profiler stopped: division by zero." in str(profiler.display())
