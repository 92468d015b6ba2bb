"""Gives a run its id and its folder, the same on every rank, without a collective."""

from __future__ import annotations

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._storage import urls
from lightning_memprof._storage.upload import Spool

# Rank 0 may be slow to begin, or not be recorded. After this long, another rank decides.
_WAIT_FOR_RANK_ZERO_S = 10.0
# In a container, a restarted process can get the same pid.
_INTERPRETER = uuid.uuid4().hex


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def place(root: str, run_id: str, rank: int) -> tuple[Path, Spool | None]:
    """The local folder of a run, and the spool if that folder is one."""
    if urls.is_remote(root):
        spool = Spool(root, run_id, rank)
        return spool.run_folder, spool
    return Path(urls.absolute(root), "memprof", run_id), None


def default_store() -> Any:
    """torch's key store, if there is a process group."""
    import torch.distributed

    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch_internals.default_store() if ready else None


def of_all_ranks(run_id: str, root: str, rank: int, world_size: int) -> tuple[str, str]:
    """The id and the log folder of a stage that is beginning. The arguments are this rank's own."""
    if world_size > 1 and (store := default_store()) is not None:
        run_id, root = json.loads(agree(store, "stages", rank, json.dumps([run_id, root])))
    return run_id, root


def agree(store: Any, topic: str, rank: int, candidate: str) -> str:
    """Each rank offers a candidate through `store`, and all get the same: rank 0's, unless it is late."""
    # torchrun's store can outlive a restart, and a rank may have died before its call. So each process counts
    # its own calls. Each node counts its own restarts too, so only a single node can tell its attempts apart.
    is_one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    prefix = (
        f"lightning_memprof/{topic}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0) if is_one_node else 0}"
    )
    key = f"{prefix}/run/{store.add(f'{prefix}/calls/{rank}/{_INTERPRETER}/{os.getpid()}', 1)}"
    deadline = time.monotonic() + _WAIT_FOR_RANK_ZERO_S
    pause = 0.002
    while rank != 0 and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.25)
    agreed: bytes = store.compare_set(key, "", candidate)
    return agreed.decode()
