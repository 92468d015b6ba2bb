"""One segment of one rank, in terms of steps and phases. It knows torch, and nothing of Lightning."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_memprof import _native, _rules, _selfcheck
from lightning_memprof._devices import Gpus
from lightning_memprof._host import Host
from lightning_memprof._inquiry import Inquiry
from lightning_memprof._options import Options
from lightning_memprof._owners import Model, Owners
from lightning_memprof._traffic import Traffic

NVML_LIBRARY_VARIABLE = "LIGHTNING_MEMPROF_NVML_LIBRARY"


@dataclass(frozen=True)
class Identity:
    run_folder: str
    run_id: str
    global_rank: int
    local_rank: int
    world_size: int
    stage: str
    host: str
    training_device: str
    strategy: str
    versions: str


class Position(NamedTuple):
    step: int
    validation_batch: int | None = None


class LiveBlock(NamedTuple):
    address: int
    size: int
    category: str
    file: str | None
    line: int | None
    # Set where there is no line.
    label: str | None


# By the process that began them, oldest first.
_running: weakref.WeakKeyDictionary[Recording, int] = weakref.WeakKeyDictionary()


def live_blocks(device: str) -> list[LiveBlock] | None:
    """What the newest recording knows to be live. None if there is none, or the device has no tap."""
    ours = [recording for recording, pid in _running.items() if pid == os.getpid()]
    try:
        blocks = ours[-1].inquiry.evidence.live_blocks(device) if ours else None
    except RuntimeError:
        return None
    return None if blocks is None else [LiveBlock(*block) for block in blocks]


class Recording:
    def __init__(
        self,
        identity: Identity,
        model: Model,
        optimizers: Callable[[], Sequence[Any]],
        options: Options,
        earlier: Recording | None = None,
    ) -> None:
        """`earlier` is the process's segment before this one, if that is still running."""
        obstacles = _selfcheck.obstacles() if options.tap else _selfcheck.TURNED_OFF
        nvml_library = os.environ.get(NVML_LIBRARY_VARIABLE) or None
        self._recorder = _native.Recorder(
            identity, _rules.paths(), _rules.markers(), obstacles, nvml_library, _rules.cells()
        )
        self.segment = self._recorder.segment
        self.take_warnings = self._recorder.take_warnings
        self.note = self._recorder.note
        self.take_series = self._recorder.take_series
        self.await_forward = self._recorder.await_forward
        self.phase = "setup"
        self._position: Position | None = None
        try:
            if obstacles.transfers is not None:
                self._recorder.note("transfers", obstacles.transfers)
            if options.tap and obstacles.stacks is not None:
                self._recorder.note("stacks", obstacles.stacks)
            self._recorder.declare("cpu", obstacles.cpu, None)
            if earlier is not None:
                if identity.stage == "script":
                    # What a stage leaves behind is no part of any set-up.
                    self.phase = "between"
                    self._recorder.enter(self.phase)
                self._recorder.inherit(earlier._recorder)
            self._gpus = Gpus(self._recorder, obstacles.cuda)
            self.owners = Owners(self._recorder, model, optimizers, adopt_cpu=obstacles.cpu is None)
            self._host = Host(self._recorder)
            sampling = options.traffic and identity.stage == "fit"
            no_tap = obstacles.cpu if identity.training_device == "cpu" else self._gpus.tap_obstacle
            self.traffic = Traffic(self._recorder, model, no_tap or obstacles.stacks) if sampling else None
            alarm = functools.partial(_native.alarm, identity.run_folder, identity.global_rank, self.segment)
            self.inquiry = Inquiry(self._recorder, model, alarm)
            _running[self] = os.getpid()
        except Exception as error:
            self._recorder.close("unfinished", f"the recording stopped: {error}")
            raise

    def enter(self, phase: str) -> None:
        # Each backward notes the line that begins it.
        if phase == self.phase and phase != "backward":
            return
        if phase != self.phase and self._gpus.counted:
            self._gpus.read_counters()
        self.phase = phase
        self._recorder.enter(phase)

    def move(self, position: Position | None, phase: str) -> None:
        """Opens `phase` at `position`, in a new step if that differs. None is before the first."""
        if position == self._position:
            self.enter(phase)
            return
        self.owners.refresh_if_needed()
        self._gpus.read_counters()
        self._gpus.read_allocators()
        self._host.update_if_due()
        self._position, self.phase = position, phase
        self._recorder.next_step(*(position or Position(0)), phase)

    def finish_batch(self, batch: object = None, *, counted: bool = True) -> None:
        """A validation batch inside a fit is not counted."""
        if counted:
            self._recorder.finish_batch()
        self.inquiry.batch_end(batch, self.owners.batch_bytes)

    def take_last_sample(self) -> None:
        """With this thread waiting, NVML and torch describe the same instant, however short the run."""
        self.owners.refresh()
        self._host.update()
        self._recorder.sample()
        self._gpus.read_allocators()

    def save_now(self) -> None:
        """Called while an exception is handled. The process may not live to close the recording."""
        self.owners.refresh()
        self._recorder.flush()
        if self.inquiry.exception():
            self._recorder.sample()
            self._recorder.flush()

    def close(self, status: str, error: str | None) -> None:
        try:
            _running.pop(self, None)
            self.inquiry.close()
            if self.traffic is not None:
                self.traffic.close()
            self._gpus.read_counters()
            if status == "finished":
                self.owners.refresh()
            else:
                self.inquiry.exception()
                self.take_last_sample()
        finally:
            self._recorder.close(status, error)
