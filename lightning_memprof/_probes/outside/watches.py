"""The ways to tell which line makes something grow, while the job's lines are traced."""

from __future__ import annotations

import dis
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Protocol

# Files, lines and functions, outermost first. It is empty if none of the job's lines was running.
Stack = tuple[tuple[str, int, str], ...]

_MUTATORS = frozenset(
    ("append", "appendleft", "extend", "add", "update", "setdefault", "insert", "write", "put")
)
# Smaller changes of a memory figure are the interpreter's own.
_NOISE_BYTES = 512
# A release is matched with an allocation that is within this share of its size.
_SAME_SIZE = 0.05
_MAX_OPEN_GAINS = 256


class Watch(Protocol):
    def line_ended(self, code: CodeType | None, line: int, stack: Callable[[], Stack]) -> None:
        """`code` is None if what has just run is not one traced line."""

    def culprits(self) -> list[Stack]:
        """The likeliest stack, and any other that is as likely. Nothing if there was no growth."""


class Lengths:
    """The line under which some containers get longer."""

    def __init__(self, measure: Callable[[], int]) -> None:
        """`measure` finds them anew each time, since a reference to one could change what the job does."""
        self._measure = measure
        self._length = measure()
        self._gains: Counter[Stack] = Counter()

    def line_ended(self, code: CodeType | None, line: int, stack: Callable[[], Stack]) -> None:
        before, self._length = self._length, self._measure()
        if self._length > before:
            self._gains[stack()] += self._length - before

    def culprits(self) -> list[Stack]:
        return [stack for stack, _ in self._gains.most_common(1)]


class Assignments:
    """The line that changes a variable of some name, for a holder whose length says nothing: a sum of
    losses, an array that is made anew, a list that was made at its full length."""

    def __init__(self, path: str) -> None:
        self._name = ["", *re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?\]|<.*?>", " ", path))][-1]
        self._found: dict[tuple[CodeType, int], tuple[int, Stack]] = {}

    def line_ended(self, code: CodeType | None, line: int, stack: Callable[[], Stack]) -> None:
        if (
            code is not None
            and line in (ranks := _changes(code, self._name))
            and (code, line) not in self._found
        ):
            self._found[code, line] = ranks[line], stack()

    def culprits(self) -> list[Stack]:
        best = max((rank for rank, _ in self._found.values()), default=0)
        return [stack for rank, stack in self._found.values() if rank == best]


@functools.lru_cache(maxsize=256)
def _changes(code: CodeType, name: str) -> dict[int, int]:
    """The lines that change what `name` refers to: 2 if they build on its value, and 1 if they replace it."""
    if name not in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return {}
    starts, line = dict(dis.findlinestarts(code)), 0
    uses: dict[int, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        # Later Pythons join two operations on variables into one instruction.
        arguments = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
        verbs = re.findall("LOAD|STORE", instruction.opname)
        for verb, argument in zip(verbs, arguments, strict=False):
            if type(argument) is str and "CONST" not in instruction.opname:
                uses[line].add(verb if argument == name else "ADD" if argument in _MUTATORS else "")
        if instruction.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            uses[line].add("ADD")
    ranks = {
        line: 2 if "LOAD" in used and used & {"STORE", "ADD"} else int("STORE" in used)
        for line, used in uses.items()
    }
    return {line: rank for line, rank in ranks.items() if rank}


class Memory:
    """The line that takes memory which is not given back, for growth that has no holder.

    A figure says nothing of which block was released. So a release is set against an earlier gain of its
    size, or else against the latest gains.
    """

    def __init__(self, gauge: Callable[[], int], least_bytes: int) -> None:
        """A gain under `least_bytes` in all is not the growth that is being looked for."""
        self._gauge = gauge
        self._least_bytes = max(least_bytes, _NOISE_BYTES)
        self._open: list[tuple[Stack, int]] = []
        self._kept: Counter[Stack] = Counter()
        # For each stack whose gain was set against a release, the stacks that had an equal claim to that.
        self._doubts: dict[Stack, set[Stack]] = defaultdict(set)
        self._first = self._level = gauge()

    def line_ended(self, code: CodeType | None, line: int, stack: Callable[[], Stack]) -> None:
        change = self._gauge() - self._level
        if abs(change) < _NOISE_BYTES:
            self._level += change
            return
        if change > 0:
            self._open.append((stack(), change))
        else:
            self._release(-change)
        if len(self._open) > _MAX_OPEN_GAINS:
            oldest, size = self._open.pop(0)
            self._kept[oldest] += size
        # What this method has itself allocated is no line's.
        now = self._gauge()
        self._first, self._level = self._first + now - self._level - change, now

    def _release(self, size: int) -> None:
        alike = [index for index, (_, gain) in enumerate(self._open) if abs(gain - size) <= size * _SAME_SIZE]
        if alike:
            others = {self._open[index][0] for index in alike}
            self._doubts[self._open.pop(alike[-1])[0]] |= others
            return
        # Several temporaries go at once when a function returns. The largest that fit are the likeliest.
        for entry in sorted(self._open, key=lambda entry: -entry[1]):
            if entry[1] <= size * (1 + _SAME_SIZE):
                self._open.remove(entry)
                size -= entry[1]
        for index in sorted(range(len(self._open)), key=lambda index: -self._open[index][1])[: size > 0]:
            self._open[index] = self._open[index][0], self._open[index][1] - size

    def culprits(self) -> list[Stack]:
        total, kept = self._level - self._first, self._kept.copy()
        for stack, size in self._open:
            kept[stack] += size
        for stack, size in kept.most_common(1):
            if total >= self._least_bytes and total / 2 <= size <= total * 2:
                return [
                    stack,
                    *(
                        other
                        for other, alike in self._doubts.items()
                        if stack in alike and other[-1:] != stack[-1:]
                    ),
                ]
        return []
