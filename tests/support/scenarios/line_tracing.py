"""Checks the line tracer beside other tracers. It needs no torch, so that every Python can run it."""

import asyncio
import bdb
import contextlib
import importlib.util
import sys
import threading

spec = importlib.util.spec_from_file_location("tracing", sys.argv[1])
tracing = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tracing)


class Log(list):
    """Lines are counted from the function's first."""

    def start(self, frame):
        self.append(f"start {frame.f_lineno - frame.f_code.co_firstlineno}")

    def line(self, frame, number):
        self.append(number - frame.f_code.co_firstlineno)

    def stop(self, frame):
        self.append("stop")


@contextlib.contextmanager
def following(*functions):
    log = Log()
    tracer = tracing.tracer(log)
    tracer.follow([function.__code__ for function in functions])
    tracer.join()
    try:
        yield log
        assert not tracer.was_displaced()
    finally:
        tracer.close()


def bystander():
    return 1


def plain():
    first = bystander()
    return first + 1


def failing():
    bystander()
    raise KeyError


def generator():
    yield 1
    yield 2


async def coroutine():
    await asyncio.sleep(0)
    return 1


PLAIN = ["start 0", 1, 2, "stop"]


def work():
    plain()
    with contextlib.suppress(KeyError):
        failing()
    steps = generator()
    next(steps), next(steps)
    with contextlib.suppress(KeyError):
        steps.throw(KeyError)


WORK = [*PLAIN, *PLAIN, "start 0", 1, "stop", "start 1", 2, "stop", "start 2", "stop"]


def check_events():
    with following(plain, failing, generator) as log:
        work()
    work()
    assert log == WORK, log
    with following(coroutine) as log:
        asyncio.run(coroutine())
    assert log == ["start 0", 1, "stop", "start 1", 2, "stop"], log


def check_another_tracer_sees_the_same(wants_lines):
    def run(inside):
        seen = []

        def other(frame, event, _):
            if frame.f_code.co_name in ("bystander", "plain", "failing", "generator"):
                frame.f_trace_lines = wants_lines
                seen.append((frame.f_code.co_name, event, frame.f_lineno))
            return other

        sys.settrace(other)
        with inside as log:
            work()
        plain()
        assert sys.gettrace() is other
        sys.settrace(None)
        return seen, log

    seen, log = run(following(plain, failing, generator))
    assert seen == run(contextlib.nullcontext())[0]
    assert log == WORK, log


def check_a_debugger_steps_and_leaves():
    stops = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is plain.__code__:
                stops.append(frame.f_lineno - frame.f_code.co_firstlineno)
            self.set_continue() if stops == [1, 2] else self.set_step()

    def debugged():
        with following(plain) as log:
            plain()
            plain()
        return log

    log = Debugger().runcall(debugged)
    assert (stops, log) == ([1, 2], PLAIN * 2), (stops, log)


def check_a_thread_that_joins():
    log, ready, closed, left = Log(), threading.Event(), threading.Event(), []
    tracer = tracing.tracer(log)
    tracer.follow([plain.__code__])

    def run():
        tracer.join()
        plain()
        ready.set()
        closed.wait()
        plain()
        left.append(sys.gettrace())

    thread = threading.Thread(target=run)
    thread.start()
    ready.wait()
    tracer.close()
    closed.set()
    thread.join()
    assert (log, left) == (PLAIN, [None]), (log, left)


def check_all_that_is_wanted_and_a_running_call():
    log, frame = Log(), sys._getframe()
    tracer = tracing.tracer(log)
    tracer.follow_all(lambda code: code is plain.__code__, [frame])
    tracer.join()
    plain()
    tracer.close()
    plain()
    assert (log[-len(PLAIN) - 2 :], frame.f_trace) == ([5, *PLAIN, 6], None), log


def check_all():
    check_all_that_is_wanted_and_a_running_call()
    check_events()
    check_another_tracer_sees_the_same(wants_lines=True)
    check_another_tracer_sees_the_same(wants_lines=False)
    check_a_debugger_steps_and_leaves()
    check_a_thread_that_joins()
    assert sys.gettrace() is None


check_all()
if hasattr(sys, "monitoring"):
    assert [sys.monitoring.get_tool(tool) for tool in range(5)] == [None] * 5
    # With no tool id to spare, it falls back to sys.settrace.
    for tool in (3, 4):
        sys.monitoring.use_tool_id(tool, "someone else")
    check_all()
print("ok")
