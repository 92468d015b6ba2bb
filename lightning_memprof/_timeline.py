"""Maps Lightning's hooks and profiler actions to steps and phases.

Hooks are not paired: a skipped batch has no end, a step that returns None has no backward. So each
one only says which phase is open now. docs/architecture.md has the resulting table.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from lightning_memprof import _job, _private
from lightning_memprof._manual import StepHooks
from lightning_memprof._recording import Position, Recording
from lightning_memprof._series import Series

_WORK = {"fit": "forward", "tune": "forward", "validate": "validation", "test": "test", "predict": "predict"}


class Timeline:
    def __init__(
        self,
        recording: Recording,
        stage: str,
        model: Any,
        trainer: Any,
        tell: Callable[..., None],
        series: Series | None,
    ) -> None:
        self._recording = recording
        self._fitting = stage == "fit"
        self._stage = stage
        self._work = _WORK[stage]
        self._model = model
        self._trainer = trainer
        # False until a loop starts with our callback in it. The Tuner's trials run without it.
        self._looping = False
        self._validating_in_fit = False
        self._in_step = False
        self._batches = 0
        self._position = Position(0)
        self._validation_batches = 0
        # The phases to return to after a checkpoint, or after a fetch inside the step.
        self._interrupted: list[str] = []
        self._step_hooks = StepHooks(tell)
        self._series = series if self._fitting else None
        self._described = False
        recording.inquiry.roots = functools.partial(_job.roots, trainer, model)

    def close(self) -> None:
        self._step_hooks.remove()

    def loop_start(self) -> None:
        self._looping = True

    def loop_end(self) -> None:
        self.epoch_end()
        self._recording.inquiry.loop_end()
        # Next, Lightning moves the model off the GPU and empties the cache.
        self._recording.take_last_sample()

    def epoch_end(self) -> None:
        self.rest()
        self._recording.inquiry.evidence.end_epoch(False)

    def rest(self) -> None:
        self._recording.enter("between" if self._batches else "setup")

    def validation_start(self) -> None:
        self._looping = True
        if self._fitting:
            self._validating_in_fit = True
            self._recording.enter("validation")

    def validation_end(self) -> None:
        if not self._fitting:
            self.loop_end()
            return
        self._validating_in_fit = False
        self._recording.inquiry.evidence.end_epoch(True)
        if self._batches:
            self._recording.move(Position(self._batches - 1), "between")
        else:
            self._recording.move(None, "setup")

    def batch_start(self, batch: Any) -> None:
        self._reach_batch(self._work)
        self._recording.owners.tag_batch(batch)
        if not self._described and not self._validating_in_fit:
            self._described = True
            self._recording.inquiry.describe(_job.settings(self._trainer, self._stage, batch))
        if self._fitting and not self._model.automatic_optimization:
            self._step_hooks.watch(self._trainer.optimizers)

    def batch_end(self, batch: Any) -> None:
        if self._validating_in_fit:
            self._validation_batches += 1
            self._recording.finish_batch(batch, counted=False)
        else:
            self._batches += 1
            self._position = Position(self._batches)
            self._recording.finish_batch(batch)
            self.rest()
            if self._series is not None:
                self._series.log_if_due()

    def backward_start(self) -> None:
        self._recording.enter("backward")

    def backward_end(self) -> None:
        self._recording.owners.tag_gradients()
        if self._in_step:
            self._recording.enter("forward")

    def optimizer_start(self) -> None:
        if self._in_step:
            # A plain `loss.backward()` fires no hook.
            self._recording.owners.tag_gradients()
        self._recording.enter("optimizer")

    def optimizer_end(self) -> None:
        self._recording.enter("forward" if self._in_step else "between")

    def checkpoint_seen(self) -> None:
        """Lightning 2.4 has no action around a save. There the phase lasts until the next boundary."""
        if self._looping and not self._in_step:
            self._recording.enter("checkpoint")

    def exception(self) -> None:
        self._recording.save_now()

    def action_start(self, kind: str) -> None:
        if not self._looping:
            return
        if kind == "checkpoint" or (kind == "fetch" and self._in_step):
            self._interrupted.append(self._recording.phase)
            self._recording.enter("checkpoint" if kind == "checkpoint" else self._batch_phase("data"))
        elif kind == "step":
            self._in_step = True
            self._reach_batch(self._work)
        elif kind == "fetch":
            self._reach_batch("data")
        elif kind in ("before_transfer", "transfer") and not self._in_step:
            self._reach_batch("transfer")
        elif kind == "training_batch" and self._recording.traffic is not None and self._is_worth_sampling():
            self._recording.traffic.begin(self._batches)

    def action_stop(self, kind: str) -> None:
        if not self._looping:
            return
        if kind == "step":
            self._in_step = False
        elif kind == "checkpoint" or (kind == "fetch" and self._in_step):
            if self._interrupted:
                self._recording.enter(self._interrupted.pop())
        elif kind == "fetch":
            # Lightning stops this action in a `finally`, so an exhausted loader shows here.
            if sys.exc_info()[0] is StopIteration and not self._validating_in_fit:
                self.rest()
        elif kind == "transfer" and not self._in_step:
            self._recording.enter(self._batch_phase(self._work))
        elif kind == "manual_optimizer_step":
            self.optimizer_end()
        elif kind == "training_batch":
            if self._recording.traffic is not None:
                self._recording.traffic.end(whole=True)
            self._recording.enter("between")

    def action_failed(self, kind: str | None) -> None:
        """The phase stays open, so that the report names the one that failed."""
        if kind == "step":
            self._in_step = False
        elif kind == "checkpoint":
            self._interrupted.clear()
        elif kind == "training_batch" and self._recording.traffic is not None:
            self._recording.traffic.end(whole=False)

    def _is_worth_sampling(self) -> bool:
        """A whole step has an optimizer step. The last is left alone: in a leak it holds the peak."""
        trainer = self._trainer
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        last = trainer.global_step + 1 == trainer.max_steps or (last_epoch and trainer.is_last_batch)
        return not last and not _private.only_accumulates(trainer)

    def _batch_phase(self, phase: str) -> str:
        return "validation" if self._validating_in_fit else phase

    def _reach_batch(self, phase: str) -> None:
        if self._validating_in_fit:
            position = Position(max(self._batches - 1, 0), self._validation_batches)
            self._recording.move(position, "validation")
        else:
            self._recording.move(self._position, phase)
