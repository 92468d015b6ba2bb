"""The search for holders, the collector's callback and the hooks on failed requests leave the job alone.

Each job leaks, so that it is searched again and again, and the named holder shows that it was.
"""

import collections
import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import planted
import pytest
import torch
from forked import merge_here
from product import MIB

from lightning_memprof import MemProfCallback

STEPS = 40


class Leaking(planted.Tiny):
    def __init__(self, action=lambda step: None):
        super().__init__()
        self.action = action

    def training_step(self, batch, batch_idx):
        self.kept.append(torch.empty(2 * MIB, dtype=torch.uint8))
        self.action(batch_idx)
        return self.layer(batch).sin().sum()


def fit(folder, model, profiled=True):
    trainer = planted.trainer(folder)
    trainer.callbacks = [each for each in trainer.callbacks if profiled or type(each) is not MemProfCallback]
    trainer.fit(model, planted.loader(STEPS))


def assert_searched(folder):
    report = merge_here(folder)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("finished", STEPS)
    assert "model.kept[*]" in [each["holder"] for each in report["findings"] if each["code"] == "leak"]
    return report


def spies(calls):
    """Objects of each kind that holds tensors, which add to `calls` whenever their own code runs."""

    def watched(base, **members):
        def spy(name):
            def method(*arguments, **options):
                calls.append((base.__name__, name))
                return getattr(base, name)(*arguments, **options)

            return method

        names = "getattribute getitem iter reversed len contains bool eq hash repr str dir call"
        names = [*(f"__{name}__" for name in names.split()), "items", "keys", "values", "get"]
        methods = {name: spy(name) for name in names if getattr(base, name, None) is not None}
        return type("Watched", (base,), methods | members)

    def note(name):
        return lambda *_: calls.append(name)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments, **options):
            calls.append(function)
            return super().__torch_function__(function, *arguments, **options)

    def numbers(held):
        calls.append("generator")
        yield held

    def one():
        return torch.ones(2)

    lazy = watched(object, data=property(note("property")), __getattr__=note("getattr"))()
    lazy.tensor = one()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], note("unpack")):
        packed = one().requires_grad_().sin()
    return [
        *(watched(base)([one()]) for base in (list, tuple, set, collections.deque, collections.UserList)),
        *(watched(base)(key=one()) for base in (dict, collections.OrderedDict, collections.UserDict)),
        *(lazy, {lazy: one()}, weakref.proxy(lazy), weakref.proxy(one()), numbers(one()), packed),
        *(one().as_subclass(Subclass), watched(Exception)(one()), watched(torch.utils.data.Dataset)()),
        # `issubclass` hashes and compares classes.
        watched(type, __hash__=type.__hash__, __eq__=type.__eq__)("WithMetaclass", (), {"table": one()})(),
        type("Unhashable", (type,), {"__eq__": note("eq")})("WithUnhashableClass", (), {})(),
        *(one().to_sparse(), one().to("meta"), one().to_mkldnn(), torch.nn.LazyLinear(2)),
    ]


def test_none_of_the_jobs_own_code_is_run(tmp_path):
    calls, model = [], Leaking()
    # One by one, since a short list and a long one are read differently.
    model.spies = [[spy] for spy in spies(calls)]
    calls.clear()
    fit(tmp_path, model)
    assert calls == []
    assert_searched(tmp_path)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_garbage_is_neither_collected_nor_kept_and_the_collector_stays_off(tmp_path):
    class Knot:
        def __init__(self):
            self.tensor, self.itself = torch.empty(2 * MIB, dtype=torch.uint8), ((self,),)

    knots, before = [], (list(gc.callbacks), gc.get_threshold(), gc.get_debug())
    fit(tmp_path, Leaking(lambda step: knots.append(weakref.ref(Knot().tensor))))
    assert not gc.isenabled()
    assert (gc.callbacks, gc.get_threshold(), gc.get_debug()) == before
    assert [knot() is not None for knot in knots] == [True] * STEPS
    gc.collect()
    assert [knot() is not None for knot in knots] == [False] * STEPS
    assert "reference-cycle" in [finding["code"] for finding in assert_searched(tmp_path)["findings"]]


def test_the_collector_stays_on_and_the_jobs_callback_hears_each_collection(tmp_path):
    def listen(phase, info):
        heard.append(phase)

    def collect(step):
        assert gc.isenabled()
        heard.clear()
        gc.collect(0)
        assert heard[-2:] == ["start", "stop"]

    heard = []
    gc.callbacks.append(listen)
    try:
        fit(tmp_path, Leaking(collect))
    finally:
        gc.callbacks.remove(listen)
    assert_searched(tmp_path)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("traced", [False, True])
def test_variables_keep_their_values_and_tensors_die_with_them(tmp_path, traced):
    def trace(frame, event, argument):
        return trace if frame.f_code.co_filename == __file__ else None

    def suspended(held):
        yield
        del held
        yield

    def job():
        local, cell, passed = torch.ones(3), torch.ones(3), torch.ones(3)
        tensors = [weakref.ref(each) for each in (local, cell, passed)]
        model = Leaking(lambda step: cell)
        model.generator = suspended(passed)
        del passed
        next(model.generator)
        fit(tmp_path, model)
        assert (local.sum(), cell.sum()) == (3, 3)
        tensors += map(weakref.ref, model.kept)
        model.kept.clear()
        next(model.generator)
        local = cell = None
        return [tensor() is None for tensor in tensors]

    before = sys.gettrace()
    sys.settrace(trace if traced else before)
    try:
        assert job() == [True] * (3 + STEPS)
    finally:
        sys.settrace(before)
    assert_searched(tmp_path)


@pytest.mark.usefixtures("no_collector")
def test_threads_may_change_what_is_being_searched(tmp_path):
    def churn():
        while not done.is_set():
            model.table.update(dict.fromkeys(range(50), model.queue[0]))
            model.queue.append(torch.ones(1))
            # CPython resizes this tuple in place, and raises if anything else has come to refer to it.
            tuple(slowly(lost[:]))
            model.table.clear()

    def slowly(references):
        yield from (reference() for reference in references)
        time.sleep(0.001)

    def lose(step):
        knot = [torch.empty(2 * MIB, dtype=torch.uint8)]
        knot.append(knot)
        lost.append(weakref.ref(knot[0]))

    model, done, lost, interval = Leaking(lose), threading.Event(), [], sys.getswitchinterval()
    model.table, model.queue = {}, collections.deque([torch.ones(1)], maxlen=100)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        try:
            fit(tmp_path, model)
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert churning.exception() is None
    assert_searched(tmp_path)


def test_huge_and_deep_structures_cost_a_bounded_time(tmp_path):
    model = Leaking(lambda step: times.append(time.thread_time()))
    model.wide = [{"id": number} for number in range(300_000)]
    model.square = [[[0.5] for _ in range(700)] for _ in range(700)]
    model.deep, model.graph, times = [], torch.ones(1, requires_grad=True), []
    for _ in range(50_000):
        model.deep, model.graph = [model.deep], model.graph.sin()
    fit(tmp_path, model)
    # The training thread's own processor time, which other processes do not add to.
    assert times[-1] - times[0] < 10
    assert_searched(tmp_path)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("caught", [False, True])
def test_a_failed_request_raises_as_it_would_and_frees_what_it_would(tmp_path, caught):
    def outcome(profiled):
        def too_much():
            scratch = torch.ones(MIB)
            scratches.append(weakref.ref(scratch))
            torch.empty(1 << 60, dtype=torch.uint8)

        def action(step):
            try:
                if step in (10, 20):
                    too_much()
            except RuntimeError as error:
                messages.append(str(error))
                if not caught:
                    raise

        torch.manual_seed(0)
        model, scratches, messages = Leaking(action), [], []
        try:
            fit(tmp_path, model, profiled)
        except RuntimeError as error:
            messages.append((type(error), str(error), error.__context__))
        return messages, [scratch() is None for scratch in scratches], model.layer.weight.tolist()

    profiled = outcome(True)
    assert profiled == outcome(False)
    assert profiled[1] == [True] * (1 + caught)
    report = merge_here(tmp_path)
    assert report["ranks"][0]["status"] == ("finished" if caught else "oom")
    assert {each["bytes"] for each in report["findings"] if each["code"] == "oom"} == {1 << 60}
