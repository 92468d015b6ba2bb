"""What `Trainer(profiler="memlab")` stands for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning_memprof import _faults
from lightning_memprof._drivers.lightning import bases
from lightning_memprof._drivers.lightning.callback import MemProfCallback
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._options import Options, ProfilerOptions, init_takes

if TYPE_CHECKING:
    from lightning_memprof._reports.load import Report


class MemLabProfiler(bases.Profiler):
    """Records as `MemProfCallback` does, with traffic, and prints annotated source after each stage.

    It takes the callback's arguments. If the Trainer also has such a callback, there is one
    recording: in the callback's `dirpath` if it gives one, and with traffic if either asks for it.
    """

    # Checkpoints can hold a pickle of the profiler, so that names only what will never move.
    __module__ = "lightning_memprof"
    _has_attached = False

    @init_takes(ProfilerOptions)
    def __init__(self, options: ProfilerOptions) -> None:
        # Lightning's base class may only be bound later, so its `__init__` is not called, and
        # every method that relies on that is overridden.
        self.dirpath = self.filename = None
        self._callback = MemProfCallback()
        self._callback._options = options

    def __setstate__(self, state: dict[str, Any]) -> None:
        bases.bind()
        vars(self).update(state)

    def __del__(self) -> None:
        pass

    def _attach(self, trainer: Any) -> None:
        if not any(isinstance(callback, MemProfCallback) for callback in trainer.callbacks):
            # Checkpoint callbacks stay last, as Lightning keeps them.
            trainer.callbacks = sorted([*trainer.callbacks, self._callback], key=bases.is_checkpoint)
        self._has_attached = True
        self._recorder = next(each for each in trainer.callbacks if isinstance(each, MemProfCallback))

    def report(self) -> Report:
        """The report on the latest run that it recorded, as `load()` gives it."""
        return vars(self).get("_recorder", self._callback).report()  # type: ignore[no-any-return]

    def _combined_with(self, theirs: Options) -> Options:
        return theirs.joined(self._callback._options)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self.dirpath = log_dir
        # Already done when the Trainer was made, unless the entry points are not installed.
        try:
            self._attach(lightning_internals.trainer_of_profiler(self))
        except Exception as error:
            _faults.raise_if_the_jobs_own(error)
            if not self._has_attached:
                _faults.warn_stopped(error)

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass

    def describe(self) -> None:
        pass

    def teardown(self, stage: str | None) -> None:
        pass
