"""Gives a Trainer's run its id and its folder. All the stages of one Trainer are one run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lightning_memprof._core import script_run
from lightning_memprof._drivers import loggers
from lightning_memprof._drivers.handover import Location
from lightning_memprof._drivers.lightning import bases
from lightning_memprof._storage import runs, urls


@dataclass
class Run:
    id: str
    folder: str | None = None
    # Set if the Trainer is part of a script's recording, whose folder then wins.
    root: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled with its Trainer, which must load whatever becomes of this class."""
        return SimpleNamespace, (), vars(self)


def of(trainer: Any) -> Run:
    """First called in the launching process, since spawned workers hand nothing back to it."""
    run: Run = vars(trainer).setdefault("_memprof_run", Run(runs.new_id()))
    if run.root is None and (script := script_run.destination()) is not None:
        run.root, run.id = script.root, script.run_id or run.id
    return run


def locate(trainer: Any, dirpath: str | None) -> Location:
    """The log folder and the run's id, for a stage that is beginning."""
    run = of(trainer)
    dirpath, log_dir = run.root or dirpath, _log_dir(trainer)
    run.id, log_dir = runs.of_all_ranks(run.id, log_dir, trainer.global_rank, trainer.world_size)
    if urls.is_remote(root := urls.absolute(dirpath or log_dir)):
        return root, run.id
    if run.folder is None or Path(run.folder).name != run.id:
        # Each stage of a forked job gets a new `version_N` folder, and the run stays in its first.
        earlier = Path(root).parent.glob(f"version_*/memprof/{run.id}") if dirpath is None else ()
        run.folder = str(min(earlier, default=Path(root, "memprof", run.id)))
    return str(Path(run.folder).parents[1]), run.id


def finder(trainer: Any, dirpath: str | None) -> Callable[[], Location | None]:
    """For the process that launches workers. Each of their stages may have its own `version_N` folder."""
    reference = weakref.ref(trainer)

    def find() -> Location | None:
        if (trainer := reference()) is None:
            return None
        usable = (
            None if loggers.owns_its_folder(trainer.logger) else getattr(trainer.logger, "save_dir", None)
        )
        run = of(trainer)
        return str(run.root or dirpath or usable or trainer.default_root_dir), run.id

    return find


def _log_dir(trainer: Any) -> str:
    """`trainer.log_dir`, which cannot be read here because it is a broadcast."""
    profiler = trainer.profiler
    is_told = isinstance(profiler, bases.Profiler) or type(profiler).__name__ == "PassThroughProfiler"
    # Lightning has just handed such a profiler the broadcast value. Another may have its own.
    told = is_told and not loggers.owns_its_folder(trainer.logger)
    return str((profiler.dirpath if told else loggers.folder_of(trainer.logger)) or trainer.default_root_dir)
