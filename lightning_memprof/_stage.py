"""One call of fit, validate, test or predict on one rank."""

from __future__ import annotations

import multiprocessing
import socket
from multiprocessing.util import Finalize
from typing import Any

from lightning_memprof import _private, _run, _script
from lightning_memprof._callback import MemProfCallback
from lightning_memprof._options import Options
from lightning_memprof._profiler import MemLabProfiler
from lightning_memprof._recording import Identity, Recording
from lightning_memprof._relay import Relay
from lightning_memprof._segment import Segment, outcome, versions
from lightning_memprof._series import Series
from lightning_memprof._timeline import Timeline


class Stage(Segment):
    def __init__(self, trainer: Any, model: Any, name: str, options: Options) -> None:
        detailed = isinstance(trainer.profiler, MemLabProfiler)
        if detailed:
            options = trainer.profiler._combined_with(options)
        run_id, run_folder, spool = _run.locate(trainer, options.dirpath)
        identity = Identity(
            run_folder=run_folder,
            run_id=run_id,
            global_rank=trainer.global_rank,
            local_rank=trainer.local_rank,
            world_size=trainer.world_size,
            stage="tune" if _private.only_tunes(trainer) else getattr(name, "value", name),
            host=socket.gethostname(),
            training_device=str(trainer.strategy.root_device),
            strategy=type(trainer.strategy).__name__,
            versions=versions(),
        )
        self._script = _script.session()
        earlier = None if self._script is None else self._script.recording()
        recording = Recording(identity, model, lambda: trainer.optimizers, options, earlier)
        if self._script is not None:
            self._script.pause()
        super().__init__(identity, recording, spool, detailed)
        self._trainer = trainer
        series = Series(trainer, recording, identity.training_device) if options.log_metrics else None
        self.listener = Timeline(recording, identity.stage, model, trainer, self.tell, series)
        # In a spawned or forked worker, any action may be the only witness of an exception.
        self.watches_every_action = multiprocessing.parent_process() is not None
        self._profiler = trainer.profiler
        self._relay = trainer.profiler = Relay(self._profiler, self)
        # A spawned or forked worker that fails gets no `on_exception`, and a forked one no `atexit`.
        self._at_exit = Finalize(None, self.abandon, exitpriority=10)

    def saw(self, exception: BaseException, action: str | None) -> None:
        """An exception is leaving an action. It may yet be caught, or the process may be killed next."""
        self.tell("action_failed", action)
        if self._outcome is None:
            # Only text is kept: the exception's traceback would keep tensors alive.
            self._outcome = outcome(exception)
            self.tell("exception")
        # A Tuner that fails may never put the callbacks back, and then no hook ends the stage.
        if action == "fit_start" and not any(
            isinstance(each, MemProfCallback) for each in self._trainer.callbacks
        ):
            self.end(exception)

    def abandon(self) -> None:
        """The stage is over, and Lightning never said so."""
        self._stop(*(self._outcome or ("failed", None)))

    def _let_go(self, status: str) -> None:
        self._at_exit.cancel()
        if self._trainer.profiler is self._relay:
            self._trainer.profiler = self._profiler
        if self._script is not None and status == "finished":
            self._script.resume(self)
