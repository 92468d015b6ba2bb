"""Gives a Trainer's run its id and its folder, the same on every rank, without a collective."""

from __future__ import annotations

import json
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_memprof import _private, _urls
from lightning_memprof._upload import Spool

# Rank 0 may be slow to reach `setup`, or have no callback. After this long, another rank decides.
_WAIT_FOR_RANK_ZERO_S = 10.0


@dataclass
class Run:
    id: str
    folder: str | None = None


def of(trainer: Any) -> Run:
    """First called in the launching process, since spawned workers hand nothing back to it."""
    new = Run(f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
    run: Run = vars(trainer).setdefault("_memprof_run", new)
    return run


def locate(trainer: Any, dirpath: str | None) -> tuple[str, str, Spool | None]:
    """Returns the run's id, the local folder to write to, and the spool if that folder is one."""
    run = of(trainer)
    log_dir = _log_dir(trainer)
    if trainer.world_size > 1:
        run.id, log_dir = json.loads(_agree(trainer.global_rank, json.dumps([run.id, log_dir])))
    if _urls.is_remote(dirpath or log_dir):
        spool = Spool(dirpath or log_dir, run.id, trainer.global_rank)
        return run.id, str(spool.run_folder), spool
    if run.folder is None or Path(run.folder).name != run.id:
        root = Path(_urls.local_path(dirpath or log_dir)).expanduser().absolute()
        # Each stage of a forked job gets a new `version_N` folder, and the run stays in its first.
        earlier = root.parent.glob(f"version_*/memprof/{run.id}") if dirpath is None else ()
        run.folder = str(min(earlier, default=root / "memprof" / run.id))
    return run.id, run.folder, None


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


def _agree(rank: int, candidate: str) -> str:
    """Every rank gets the same candidate, rank 0's unless it is late, through torch's key store."""
    import torch.distributed

    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return candidate
    store = _private.default_store()
    # torchrun's store outlives a restart, and a rank may have died before it was counted.
    prefix = f"lightning_memprof/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/run/{store.add(f'{prefix}/stages/{rank}', 1)}"
    deadline = time.monotonic() + _WAIT_FOR_RANK_ZERO_S
    pause = 0.002
    while rank != 0 and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.25)
    agreed: bytes = store.compare_set(key, "", candidate)
    return agreed.decode()
