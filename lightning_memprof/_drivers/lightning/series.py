"""Sends a few figures to the Trainer's loggers. The recorder has them already, so nothing is synced."""

from __future__ import annotations

from typing import Any

from lightning_memprof import _faults, _native
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._probes import host

_MIB = 1 << 20
# In the order of `Recorder.take_recent`.
_TOTALS = ("peak", "allocated", "reserved", "device_used")


class Series:
    def __init__(self, trainer: Any, recorder: _native.Recorder, device: str) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._device = device
        self._loggers = list(trainer.loggers)

    def log_if_due(self) -> None:
        """Called when a training batch has ended."""
        step = lightning_internals.step_to_log(self._trainer) if self._loggers else None
        figures = [] if step is None else self._take_figures()
        for logger in list(self._loggers) if figures else ():
            try:
                series = {f"memprof{logger.group_separator}{name}_mib": size / _MIB for name, size in figures}
                logger.log_metrics(series, step=step)
            except Exception as error:
                _faults.raise_if_the_jobs_own(error)
                self._loggers.remove(logger)
                _faults.warn(f"{type(logger).__name__} refused its figures, and gets no more: {error}")

    def _take_figures(self) -> list[tuple[str, int]]:
        totals, phase_peaks = self._recorder.take_recent(self._device)
        known = [(name, size) for name, size in zip(_TOTALS, totals, strict=True) if size is not None]
        if (resident := host.resident_bytes()) is not None:
            known.append(("host", resident))
        return known + [(f"peak_{phase}", size) for phase, size in phase_peaks]
