"""A script's recording from its start to its end: one segment before each Trainer's stage, and one after."""

from __future__ import annotations

import os
import socket
import weakref
from typing import Any

from lightning_memprof import _faults, _run, _script, _urls
from lightning_memprof._options import Options
from lightning_memprof._recording import Identity, Recording
from lightning_memprof._script import ranks
from lightning_memprof._script.hooks import GlobalHooks
from lightning_memprof._script.loop import Loop
from lightning_memprof._script.models import Models
from lightning_memprof._segment import Segment, versions

_OPTIONS = Options(dirpath=None, traffic=False, tap=True, log_metrics=False)


class Session:
    def __init__(self, root: str) -> None:
        self.root = _urls.absolute(root)
        self._pid = os.getpid()
        self._segment: Segment | None = None
        self._hooks: GlobalHooks | None = None
        self._had_a_stage = False
        _script.set_session(self)
        self._begin(None)

    def is_ours(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._pid

    def tell(self, event: str, *args: object) -> None:
        if self._segment is not None and self.is_ours():
            self._segment.tell(event, *args)

    def recording(self) -> Recording | None:
        return self._segment.recording if self._segment is not None and self.is_ours() else None

    def pause(self) -> None:
        """A Trainer's stage has begun."""
        self._had_a_stage = True
        self._end(None)

    def resume(self, stage: Segment) -> None:
        if _script.session() is self and self._segment is None and self.is_ours():
            self._begin(stage)

    def close(self, exception: BaseException | None) -> None:
        _script.set_session(None)
        os.environ.pop(_script.RUN_ID_VARIABLE, None)
        ended_well = isinstance(exception, SystemExit) and not exception.code
        self._end(None if ended_well else exception)

    def _begin(self, stage: Segment | None) -> None:
        try:
            if stage is None:
                known = ranks.find()
                run_id = ranks.run_id(known)
            else:
                known = ranks.Ranks(*(getattr(stage.identity, name) for name in ranks.Ranks._fields))
                run_id = stage.identity.run_id
            # For the ranks that Lightning launches from this process.
            os.environ[_script.RUN_ID_VARIABLE] = run_id
            if known is not None:
                self._segment = self._new_segment(run_id, known, None if stage is None else stage.recording)
                self._hooks = GlobalHooks(self.tell)
        except BaseException as error:
            _faults.warn_stopped(error)

    def _new_segment(self, run_id: str, known: ranks.Ranks, earlier: Recording | None) -> Segment:
        folder, spool = _run.place(self.root, run_id, known.global_rank)
        identity = Identity(str(folder), run_id, *known, "script", socket.gethostname(), "", "", versions())
        models, optimizers = Models(), weakref.WeakSet[Any]()
        recording = Recording(identity, models, lambda: list(optimizers), _OPTIONS, earlier)
        segment = Segment(identity, recording, spool, detailed=False)
        segment.listener = Loop(recording, models, optimizers, segment.tell)
        return segment

    def _end(self, exception: BaseException | None) -> None:
        segment, hooks, self._segment, self._hooks = self._segment, self._hooks, None, None
        if hooks is not None:
            hooks.remove()
        if segment is not None and self.is_ours():
            trained = isinstance(segment.listener, Loop) and segment.listener.clock.steps > 0
            if not trained and not self._had_a_stage:
                segment.tell("no_steps")
            # The Trainer's stages have printed their own summaries.
            segment.end(exception, quietly=self._had_a_stage and not trained and exception is None)
