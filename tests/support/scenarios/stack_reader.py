"""Compares the tap's stack reader with Python's own, in awkward places. It needs no torch."""

import asyncio
import importlib.util
import sys

spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
checked = 0


def own(frame):
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return frames


def check(*_):
    global checked
    read, expected = native.read_stack(), own(sys._getframe())
    assert read == expected, (read, expected)
    checked += 1


def generator():
    yield check()
    yield from (check() for _ in range(2))


def recurse(depth):
    return recurse(depth - 1) if depth else check()


async def coroutine():
    await asyncio.sleep(0)
    check()


class Awkward:
    def __init__(self):
        check()

    @property
    def value(self):
        return check()

    def __del__(self):
        check()


def holds_one():
    held = Awkward()
    return held.value


# Enough rounds for the interpreter to specialise and inline these calls.
for _ in range(300):
    list(generator())
    holds_one()
    sorted([1], key=check)
recurse(500)
asyncio.run(coroutine())
far = "def 関数():\n" + "\n" * 70_000 + "    for _ in range(2):\n        check(\n" + "\n" * 300 + "1)\n関数()"
for name in ("ascii.py", "é.py", "日本.py", "🙂.py"):
    exec(compile(far, name, "exec"))
# Each function dies before the next is made, which then takes its address.
for number in range(200):
    scope = {"check": check}
    exec(compile("\n" * (number % 7) + "def made(): check()", f"file{number % 5}.py", "exec"), scope)
    scope.pop("made")()
print(checked)
