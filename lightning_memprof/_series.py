"""Sends a few figures to the Trainer's loggers. The recorder has them already, so nothing is synced."""

from __future__ import annotations

from typing import Any

from lightning_memprof import _faults, _private
from lightning_memprof._recording import Recording

_MIB = 1 << 20


class Series:
    def __init__(self, trainer: Any, recording: Recording, device: str) -> None:
        self._trainer = trainer
        self._recording = recording
        self._device = device
        self._loggers = list(trainer.loggers)

    def log_if_due(self) -> None:
        """Called when a training batch has ended."""
        step = _private.step_to_log(self._trainer) if self._loggers else None
        figures = [] if step is None else self._recording.take_series(self._device)
        for logger in list(self._loggers) if figures else ():
            try:
                series = {f"memprof{logger.group_separator}{name}_mib": size / _MIB for name, size in figures}
                logger.log_metrics(series, step=step)
            except Exception as error:
                _faults.raise_if_the_jobs_own(error)
                self._loggers.remove(logger)
                _faults.warn(f"{type(logger).__name__} refused its figures, and gets no more: {error}")
