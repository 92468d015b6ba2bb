"""Follows one meter, and looks closer once it keeps rising. A rank and a loader's worker both run this."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from lightning_memprof._probes.outside import shares
from lightning_memprof._probes.outside.hunt import Hunt, Quarry
from lightning_memprof._probes.outside.meters import Footprint, Meter
from lightning_memprof._probes.outside.pace import Allowance, Climb
from lightning_memprof._probes.outside.shares import Baseline, Share
from lightning_memprof._probes.outside.watches import Stack
from lightning_memprof._probes.outside.window import CodeRules
from lightning_memprof._tensors.holders import Root, census, scopes
from lightning_memprof._tensors.holders.scales import Scales, Weight

# The first reading is taken after this batch, when lazy state exists.
_FIRST_BATCH = 2
# The meter is read at each of the first ticks, at an epoch's end and after its first rises.
# Otherwise the readings are this share of the stage's age apart, within these bounds.
_EARLY_TICKS, _CLOSELY_READ_RISES = 16, 20
_GAP_SHARE, _GAP_S = 0.02, (0.02, 1.0)
_READ_S, _READ_SHARE = 0.03, 0.001
# Asking the C library takes milliseconds in a heap that is in pieces. A job that grows can afford more of it.
_READ_SHARE_WHILE_GROWING = 0.004
# The first census is taken after this steady rise, and the second after as much again. So the holder is known
# well before the 32 MiB at which a finding warns.
_RISE_BYTES = 8 << 20
# Later ones follow each doubling, and after the first few only within this share of the time.
_FREE_CENSUSES, _CENSUS_SHARE = 4, 0.003
# The loop's end gets one if more than one part in this many of the gain has come since the last.
_WORTH_A_LAST_CENSUS = 10
# The libraries take far longer to weigh than the job's own objects, so they wait until those have failed to
# explain the gain. Growth that comes in a few rare jumps cannot wait, as the job may end first. They are
# weighed again until a comparison has spanned more rises than that, in which a holder would stand out.
_FEW_RISES, _BATCHES_A_RARE_RISE = 5, 4
# A holder with a smaller share of the gain is not worth tracing for.
_WORTH_A_LINE = 0.15
# Garbage has native parts that cannot be weighed, so it need only weigh this share of what it is to explain.
_GARBAGE_EXPLAINS = 0.3

# The census's number, the batches by the first and by this one, and the footprint's gain.
Moment = tuple[int, int, int, int]


class Sink(Protocol):
    def footprint(self, device: str, batches: int, footprint: Footprint) -> None: ...
    def shares(self, device: str, moment: Moment, shares: list[Share]) -> None: ...
    def line(self, device: str, path: str, stacks: list[Stack]) -> None: ...


@dataclass(frozen=True)
class Job:
    """What a search needs to know of the process's code and objects."""

    own_roots: Callable[[], Sequence[Root]]
    package: str
    rules: CodeRules
    # The size of the tap's block at an address.
    block_bytes: Callable[[int], int | None]
    # Weighing the libraries in a forked worker copies all of their pages, so there it is the last resort.
    spares_libraries: bool = False

    def roots(self) -> list[Root]:
        variables = scopes.variables(self.package, tuple(prefix for prefix, _ in self.rules.paths))
        return [
            *self.own_roots(),
            *(Root(name, value, "variable") for group in variables for name, value in group),
        ]


class Search:
    def __init__(self, meter: Meter, job: Job, sink: Sink, batches: int = 0) -> None:
        """`batches` have ended already."""
        self._meter = meter
        self._job = job
        self._sink = sink
        self._hunt = Hunt(meter, job.roots, job.rules)
        self._climb = Climb()
        self._batches = batches
        self._ticks = self._censuses = self._whole_censuses = 0
        self._started = self._next_reading = time.monotonic()
        self._reading = Allowance(_READ_S, _READ_SHARE)
        self._weighing = Allowance(0.001, _CENSUS_SHARE)
        self.gained = 0
        # The readings that were new highs since the first census, now and at the last with the libraries.
        self._rises = self._rises_compared = 0
        self._baseline: Baseline | None = None
        # The batches and the gain at the first census, and the gain at the last and for the next.
        self._first = (0, 0)
        self._weighed_at = self._next_census = 0
        self._needs_libraries = False
        # What waited for Python's collector when the libraries were first weighed.
        self._garbage: Weight | None = None
        # Whether there is something new for an alarm to go by.
        self.has_news = False

    @property
    def has_holders(self) -> bool:
        return self._censuses > 1

    @property
    def sleeps_until(self) -> float:
        """Until then, by `time.monotonic`, the ends of batches need only be counted."""
        is_awake = self._ticks < _EARLY_TICKS or not self._hunt.is_idle or self._awaits_garbage()
        return 0.0 if is_awake else self._next_reading

    def tick(self, batches: int, *, ends_batch: bool) -> None:
        """A batch has ended, or else an epoch or a validation. `batches` have ended in all."""
        self._end_stretch()
        ticks = batches - self._batches + (not ends_batch)
        self._ticks, self._batches = self._ticks + ticks, batches
        self._hunt.rhythm.tick(ticks, is_boundary=not ends_batch)
        if batches < _FIRST_BATCH:
            return
        if self._awaits_garbage():
            # A tick after the census, so that the job has two short pauses and not one long one.
            self._garbage, _ = self._weigh_garbage()
        elif self._ticks <= _EARLY_TICKS or not ends_batch or time.monotonic() >= self._next_reading:
            self._next_reading = time.monotonic() + _GAP_S[0]
            if self._reading.is_left():
                self._read()
                self._weigh_if_due()
        self._hunt.begin_stretch()

    def finish(self, batches: int) -> None:
        """The loop has ended."""
        self._end_stretch()
        self._batches = batches
        if batches < _FIRST_BATCH:
            return
        self._read()
        if self._baseline is None or not (self.has_holders or self.gained >= self._next_census):
            return
        has_grown = (self.gained - self._weighed_at) * _WORTH_A_LAST_CENSUS >= max(self.gained, _RISE_BYTES)
        was_cleared = self.gained * 2 < self._weighed_at
        if was_cleared or (has_grown and (not self._needs_libraries or self._may_weigh())):
            self._compare(self._baseline, is_last=True)

    def _awaits_garbage(self) -> bool:
        return self._needs_libraries and self._garbage is None and self._meter.device == "cpu"

    def _may_weigh(self) -> bool:
        if self._needs_libraries:
            is_free = self._rises_compared <= _FEW_RISES and self._whole_censuses < _FREE_CENSUSES
        else:
            is_free = self._censuses < _FREE_CENSUSES
        return is_free or self._weighing.is_left()

    def _weigh_if_due(self) -> None:
        if self._baseline is None and self._climb.steady_bytes >= _RISE_BYTES:
            is_rare = self._rises <= _FEW_RISES and self._batches >= self._rises * _BATCHES_A_RARE_RISE
            self._start_over(with_libraries=is_rare and not self._job.spares_libraries)
        elif self._baseline is not None and self.gained >= self._next_census and self._may_weigh():
            self._compare(self._baseline)

    def close(self) -> None:
        self._end_stretch()

    def _end_stretch(self) -> None:
        for path, stacks in self._hunt.end_stretch().items():
            self._sink.line(self._meter.device, path, stacks)
            self.has_news = True

    def _read(self) -> None:
        started, now = time.thread_time(), time.monotonic()
        footprint = self._meter.read()
        self._sink.footprint(self._meter.device, self._batches, footprint)
        self.gained, rises = footprint.gained, self._climb.rises_to(footprint.gained)
        self._rises += rises
        gap = min(max((now - self._started) * _GAP_SHARE, _GAP_S[0]), _GAP_S[1])
        self._next_reading = now if rises and self._rises <= _CLOSELY_READ_RISES else now + gap
        self._reading.spend(time.thread_time() - started)

    def _take_census(self, baseline: Baseline | None, *, with_libraries: bool) -> census.Census:
        has_changed = baseline.has_changed if baseline is not None else lambda *_: False
        scales = Scales(self._job.block_bytes)
        taken = census.take(
            self._job.roots(), scales, census.NOTABLE, has_changed if with_libraries else None
        )
        # What the census itself took is no growth. It may also have set off a collection.
        self.gained = self._meter.read(excused=True).gained
        return taken

    def _start_over(self, *, with_libraries: bool) -> None:
        self._baseline = Baseline(self._take_census(None, with_libraries=with_libraries))
        self._needs_libraries, self._rises = with_libraries, 0
        self._censuses += 1
        self._first, self._weighed_at = (self._batches, self.gained), self.gained
        self._next_census = self.gained + _RISE_BYTES
        self._hunt.listen()

    def _compare(self, baseline: Baseline, *, is_last: bool = False) -> None:
        started = time.thread_time()
        figure = "host" if self._meter.device == "cpu" else "device"
        latest = self._take_census(baseline, with_libraries=self._needs_libraries)
        if latest.has_libraries:
            self._whole_censuses, self._rises_compared = self._whole_censuses + 1, self._rises
        if (gain := self.gained - self._first[1]) * 2 < _RISE_BYTES and not (is_last and self.has_holders):
            self._next_census += _RISE_BYTES
            self._weighing.spend(time.thread_time() - started)
            return
        gain, is_whole = max(gain, 1), latest.has_libraries or is_last
        found = shares.divide(
            baseline, latest, gain, figure, lambda size: is_whole and self._is_garbage(size)
        )
        is_unexplained = found[-1][0].grown_bytes * 2 > gain
        self._censuses += 1
        self._reading.share = _READ_SHARE_WHILE_GROWING
        moment = (self._censuses, self._first[0], self._batches, self.gained)
        self._sink.shares(self._meter.device, moment, [share for share, _ in found])
        self._hunt.want(self._quarries(found, gain))
        self._weighed_at, self._next_census = self.gained, self.gained + max(gain, _RISE_BYTES)
        if is_unexplained and (not is_whole or (latest.is_complete and not baseline.census.is_complete)):
            self._start_over(with_libraries=True)
        else:
            self._needs_libraries = latest.has_libraries and (
                is_unexplained or any(part is not None and part.in_library for _, part in found)
            )
        self._weighing.spend(time.thread_time() - started)

    def _quarries(self, found: list[tuple[Share, census.Part | None]], gain: int) -> dict[str, Quarry]:
        large = [(share, part) for share, part in found if share.grown_bytes >= gain * _WORTH_A_LINE]
        wanted = {
            share.path: Quarry(part, gains_items=(share.items or 0) > (share.first_items or 0))
            for share, part in large
            if part is not None
        }
        # The line that takes the memory is also wanted where it need not be the one that keeps it.
        is_in_doubt = any(share.contents == "native" or self._meter.device != "cpu" for share, _ in large)
        if is_in_doubt or found[-1][0].grown_bytes * 2 > gain:
            wanted[""] = Quarry(None, bytes_per_batch=gain // max(self._batches - self._first[0], 1))
        return wanted

    def _weigh_garbage(self) -> tuple[Weight, bool]:
        self._meter.read()
        found = census.weigh_garbage(Scales(self._job.block_bytes))
        self._meter.read(excused=True)
        return found

    def _is_garbage(self, size: int) -> bool:
        if self._meter.device != "cpu" or size * 4 < _RISE_BYTES:
            return False
        weight, is_plentiful = self._weigh_garbage()
        before = self._garbage or Weight(natives=math.inf)
        # The native objects of closed figures weigh nothing that can be seen. They count while there are more
        # of them at every look, which is not so of garbage that comes and goes.
        gains_natives = weight.natives > before.natives
        self._garbage = before._replace(natives=weight.natives if gains_natives else math.inf)
        return is_plentiful or gains_natives or weight.host - before.host >= size * _GARBAGE_EXPLAINS
