"""The segment of a framework's stage, which takes over from a script's recording and hands back to it."""

from __future__ import annotations

from lightning_memprof._core import script_run
from lightning_memprof._core.driver import Driver
from lightning_memprof._core.identity import Identity
from lightning_memprof._core.segment import Segment
from lightning_memprof._options import Options
from lightning_memprof._vocabulary import Status


class StageSegment(Segment):
    def __init__(
        self, identity: Identity, root: str, driver: Driver, options: Options, *, detailed: bool = False
    ) -> None:
        script_run.end_open_ended()
        self._script = script = script_run.current
        earlier = None if script is None else script.segment()
        super().__init__(identity, root, driver, options, earlier=earlier, detailed=detailed)
        if script is not None:
            script.pause()

    def _detach(self, status: Status) -> None:
        super()._detach(status)
        if self._script is not None and status == "finished":
            self._script.resume(self)
