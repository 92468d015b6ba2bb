"""LineProfiler against planted sizes. A figure is taken from the level at which the function was entered."""

import asyncio
import copy
import functools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from line_figures import PEAK, column, nets, on_cpu, peaks, straight, take
from product import MIB

pytestmark = pytest.mark.usefixtures("no_garbage_is_released_meanwhile")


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


def test_a_copy_has_the_functions_and_not_the_figures():
    with on_cpu(straight) as profiler:
        straight()
    for other in (copy.deepcopy(profiler), pickle.loads(pickle.dumps(profiler))):
        with other:
            straight()
        assert column(other, straight, "hits") == [1] * 7
