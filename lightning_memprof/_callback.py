"""The callback. It only forwards hooks: all state lives in a `Stage` that `setup` makes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from lightning_memprof import _bases, _faults, _private
from lightning_memprof._options import Options

if TYPE_CHECKING:
    from lightning_memprof._stage import Stage


class MemProfCallback(_bases.Callback):
    """Records the memory of every rank to `<dirpath>/memprof/<run id>/`.

    Args:
        dirpath: Where the `memprof` folder goes. The default is the Trainer's log folder.
        traffic: Estimate the bytes that each line reads and writes, on two early training steps,
            which run slower.
        tap: With False, torch's libraries are left unpatched. A GPU is then measured by torch's
            counters at phase boundaries, with no lines, and the CPU is not measured.
        log_metrics: Send peaks and totals to the Trainer's loggers, at its logging interval.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        traffic: bool = False,
        *,
        tap: bool = True,
        log_metrics: bool = True,
    ) -> None:
        _bases.bind()
        self._options = Options.checked(dirpath, traffic, tap, log_metrics)
        self._stage: Stage | None = None

    def __getstate__(self) -> dict[str, Any]:
        injected = _private.INJECTED_INTO_CALLBACKS
        return {name: value for name, value in vars(self).items() if name not in injected} | {"_stage": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _bases.bind()
        vars(self).update(state)

    def _tell(self, event: str, *args: Any) -> None:
        if self._stage is not None:
            self._stage.tell(event, *args)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        first = next(
            callback for callback in [*trainer.callbacks, self] if isinstance(callback, MemProfCallback)
        )
        if first is not self:
            return
        if self._stage is not None:
            self._stage.abandon()
        try:
            from lightning_memprof._stage import Stage

            self._stage = Stage(trainer, pl_module, stage, self._options)
        except BaseException as error:
            self._stage = None
            _faults.warn_stopped(error)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, exception: BaseException | None) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            stage.end(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell("loop_start")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell("epoch_end")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell("loop_end")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell("validation_start")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell("validation_end")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._tell("batch_start", batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any = None, batch: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self._tell("batch_end", batch)

    on_test_start = on_predict_start = on_train_start
    on_test_end = on_predict_end = on_train_end
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._tell("backward_start")

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._tell("backward_start")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._tell("backward_end")

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._tell("optimizer_start")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._tell("checkpoint_seen")
