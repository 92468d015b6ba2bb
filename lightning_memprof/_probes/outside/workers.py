"""Gets a search to run inside a data loader's workers, and brings its results back to the rank.

`multiprocessing` hands each new process a copy of some settings, by fork or by pickle. A ticket among them
wakes up in those children that an iterator has started. Each says that it is a worker, and the first of a
loader's workers follows its own memory. They write to a pipe that never blocks, and that the rank reads now
and then.
"""

from __future__ import annotations

import fcntl
import functools
import json
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import register_after_fork
from typing import Any, NamedTuple

import torch

from lightning_memprof import _faults
from lightning_memprof._internals import python as python_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals.library import Marker
from lightning_memprof._probes.outside.job import Job, JobCode
from lightning_memprof._probes.outside.meters import Footprint, HostMeter
from lightning_memprof._probes.outside.search import GrowthSearch, Moment
from lightning_memprof._probes.outside.shares import Share
from lightning_memprof._probes.outside.watches import Stack
from lightning_memprof._tensors.holders import Root

_KEY = "lightning_memprof"
# A process that is started under a function of one of these names is making batches.
_ITERATING = ("__iter__", "__next__", "_get_iterator")
_MAX_FRAMES = 8
_MAX_SHARES = 3


class Address(NamedTuple):
    pid: int
    descriptor: int
    # Another process may have the id by the time that a worker writes.
    inode: int


class Mailbox:
    """The rank's end. A persistent worker outlives a stage, so there is one for the life of the process."""

    def __init__(self) -> None:
        self._descriptor, writer = os.pipe()
        os.close(writer)
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_NONBLOCK)
        self._address = Address(os.getpid(), self._descriptor, os.fstat(self._descriptor).st_ino)
        # That of the segment that opened it last.
        self._opener: JobCode | None = None
        # None tells new workers not to search.
        self.code: JobCode | None = None
        # The children that have written. Whoever reads the messages keeps this up to date.
        self.workers: set[int] = set()
        register_after_fork(self, Mailbox._in_fork)

    def open(self, code: JobCode) -> None:
        self._opener = self.code = code
        python_internals.inherited_settings()[_KEY] = self

    def close(self, code: JobCode | None) -> None:
        """`code` is that that `open` was given. A segment may end after the next has begun."""
        if code is self._opener:
            self._opener = None
            python_internals.inherited_settings().pop(_KEY, None)

    def take(self) -> list[list[Any]]:
        """Each message is a worker's process id, a word, and that word's arguments."""
        chunks = []
        with suppress(BlockingIOError):
            while chunk := os.read(self._descriptor, 1 << 16):
                chunks.append(chunk)
        return [json.loads(line) for line in b"".join(chunks).splitlines()]

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """Runs in the rank as it spawns a child. A child that is no worker need not even import this."""
        if self._opener is not None and _is_iterating():
            return _wake_up, (self._address, self.code)
        return type(None), ()

    def _in_fork(self) -> None:
        was_open = self._opener is not None
        self.close(self._opener)
        if was_open and _is_iterating():
            _wake_up(self._address, self.code)


@functools.cache
def mailbox(pid: int) -> Mailbox:
    """`pid` is the caller's own, so that a fork gets a new one."""
    return Mailbox()


def _is_iterating() -> bool:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name not in _ITERATING:
        frame = frame.f_back
    return frame is not None


def _wake_up(address: Address, code: JobCode | None) -> None:
    """Runs in a new worker. Whatever goes wrong here, the worker must start."""
    with suppress(Exception):
        agent = _Agent(address)
        agent.send("started")
        if code is not None:
            agent.follow_fetches(code)


class _Agent:
    """The worker's end, and its search's `Sink`."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._search: GrowthSearch | None = None
        self._batches = 0
        self._originals: dict[Any, Callable[..., Any]] = {}

    def send(self, *message: object) -> None:
        path = f"/proc/{self._address.pid}/fd/{self._address.descriptor}"
        text = json.dumps([os.getpid(), *message]).encode() + b"\n"
        with suppress(OSError):
            # A longer message could be mixed with another worker's.
            if len(text) <= select.PIPE_BUF and os.stat(path).st_ino == self._address.inode:  # noqa: PTH116
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                try:
                    os.write(descriptor, text)
                finally:
                    os.close(descriptor)

    def follow_fetches(self, code: JobCode) -> None:
        def fetch(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
            original = next(each for kind, each in originals.items() if isinstance(fetcher, kind))
            batch = original(fetcher, *args, **kwargs)
            try:
                self._fetched(fetcher, code)
            except BaseException as error:
                self._stop()
                _faults.raise_if_the_jobs_own(error)
            return batch

        originals = self._originals = {
            kind: vars(kind)["fetch"] for kind in torch_internals.fetcher_classes()
        }
        for kind in self._originals:
            kind.fetch = fetch

    def _fetched(self, fetcher: Any, code: JobCode) -> None:
        if self._search is None:
            # A loader's workers run the same code, so one speaks for all.
            if getattr(torch.utils.data.get_worker_info(), "id", 0) != 0:
                self._stop()
                return
            self._search = GrowthSearch(HostMeter(int, int), _job(fetcher, code), self)
        self._batches += 1
        self._search.tick(self._batches, ends_batch=True)

    def _stop(self) -> None:
        for kind, original in self._originals.items():
            kind.fetch = original
        if self._search is not None:
            self._search.close()

    def footprint(self, device: str, batches: int, footprint: Footprint) -> None:
        """The rank samples its workers itself."""

    def shares(self, device: str, moment: Moment, shares: list[Share]) -> None:
        self.send("shares", moment, sorted(shares, key=lambda share: -share.grown_bytes)[:_MAX_SHARES])

    def line(self, device: str, path: str, stacks: list[Stack]) -> None:
        self.send("line", path, [stack[-_MAX_FRAMES:] for stack in stacks[:2]])


def _job(fetcher: Any, code: JobCode) -> Job:
    dataset, collate = fetcher.dataset, fetcher.collate_fn
    roots = [Root("dataset", dataset, "loader", "dataset"), Root("collate_fn", collate, "variable")]
    if (iterator := getattr(fetcher, "dataset_iter", None)) is not None:
        roots.append(Root("iter(dataset)", iterator, "variable"))
    # A forked worker still has the frames of the rank's loop under its own.
    markers = [Marker(__file__, "fetch", "", "starts"), *code.markers]
    own = code.own._replace(package=python_internals.package_of(type(dataset)))
    return Job(lambda: roots, code._replace(markers=markers, own=own), None)
