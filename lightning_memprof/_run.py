"""Gives a Trainer's run its id and its folder, the same on every rank, without a collective."""

from __future__ import annotations

import json
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_memprof import _private, _script, _urls
from lightning_memprof._upload import Spool

# Rank 0 may be slow to reach `setup`, or have no callback. After this long, another rank decides.
_WAIT_FOR_RANK_ZERO_S = 10.0


@dataclass
class Run:
    id: str
    folder: str | None = None
    # Set if the Trainer is part of a script's recording, whose folder then wins.
    root: str | None = None


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def of(trainer: Any) -> Run:
    """First called in the launching process, since spawned workers hand nothing back to it."""
    run: Run = vars(trainer).setdefault("_memprof_run", Run(new_id()))
    if run.root is None and (script := _script.run()) is not None:
        run.root, run.id = script[0], script[1] or run.id
    return run


def locate(trainer: Any, dirpath: str | None) -> tuple[str, str, Spool | None]:
    """Returns the run's id, the local folder to write to, and the spool if that folder is one."""
    run = of(trainer)
    dirpath, log_dir = run.root or dirpath, _log_dir(trainer)
    if trainer.world_size > 1 and (store := default_store()) is not None:
        agreed = agree(store, "stages", trainer.global_rank, json.dumps([run.id, log_dir]))
        run.id, log_dir = json.loads(agreed)
    folder, spool = place(dirpath or log_dir, run.id, trainer.global_rank)
    if spool is None and (run.folder is None or Path(run.folder).name != run.id):
        # Each stage of a forked job gets a new `version_N` folder, and the run stays in its first.
        earlier = folder.parents[1].parent.glob(f"version_*/memprof/{run.id}") if dirpath is None else ()
        run.folder = str(min(earlier, default=folder))
    return run.id, run.folder or str(folder), spool


def place(root: str, run_id: str, rank: int) -> tuple[Path, Spool | None]:
    """The local folder of a run, and the spool if that folder is one."""
    if _urls.is_remote(root):
        spool = Spool(root, run_id, rank)
        return spool.run_folder, spool
    return Path(_urls.absolute(root), "memprof", run_id), None


def _log_dir(trainer: Any) -> str:
    """`trainer.log_dir`, which cannot be read here because it is a broadcast."""
    from lightning_memprof._profiler import MemLabProfiler

    profiler = trainer.profiler
    if isinstance(profiler, MemLabProfiler) or type(profiler).__name__ == "PassThroughProfiler":
        # Lightning has just handed it the broadcast value. Another profiler may have its own.
        folder = profiler.dirpath
    elif logger := trainer.logger:
        versioned = any(base.__name__ in ("TensorBoardLogger", "CSVLogger") for base in type(logger).__mro__)
        folder = logger.log_dir if versioned else logger.save_dir
    else:
        folder = None
    return str(folder or trainer.default_root_dir)


def default_store() -> Any:
    """torch's key store, if there is a process group."""
    import torch.distributed

    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _private.default_store() if ready else None


def agree(store: Any, topic: str, rank: int, candidate: str) -> str:
    """Every rank gets the same candidate, rank 0's unless it is late."""
    # torchrun's store outlives a restart, and a rank may have died before it was counted.
    prefix = f"lightning_memprof/{topic}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/run/{store.add(f'{prefix}/calls/{rank}', 1)}"
    deadline = time.monotonic() + _WAIT_FOR_RANK_ZERO_S
    pause = 0.002
    while rank != 0 and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.25)
    agreed: bytes = store.compare_set(key, "", candidate)
    return agreed.decode()
