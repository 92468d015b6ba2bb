"""Works out a script's rank and its run's id, often before there is a process group to ask."""

from __future__ import annotations

import os
import re
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed

from lightning_memprof._core import script_run
from lightning_memprof._storage import runs

_STORE_TIMEOUT = timedelta(seconds=10)


class Ranks(NamedTuple):
    global_rank: int
    local_rank: int
    world_size: int


def _number(*names: str) -> int | None:
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def _is_one_of_sruns_tasks() -> bool:
    return (_number("SLURM_STEP_NUM_TASKS") or 1) > 1


def find() -> Ranks | None:
    """None on the later nodes of Lightning's own launcher, where only the Trainer knows."""
    local = _number("LOCAL_RANK", "SLURM_LOCALID")
    if runs.default_store() is not None:
        rank = torch.distributed.get_rank()
        return Ranks(rank, rank if local is None else local, torch.distributed.get_world_size())
    if (given := _number("RANK")) is not None:
        return Ranks(given, local or 0, _number("WORLD_SIZE") or 1)
    if _is_one_of_sruns_tasks():
        return Ranks(_number("SLURM_PROCID") or 0, local or 0, _number("SLURM_STEP_NUM_TASKS") or 1)
    if _number("NODE_RANK", "GROUP_RANK"):
        return None
    return Ranks(local or 0, local or 0, _number("WORLD_SIZE") or 1)


def run_id(ranks: Ranks | None) -> str:
    if given := os.environ.get(script_run.RUN_ID_VARIABLE):
        return re.sub(r"[^\w-]", "_", given)
    own = runs.new_id()
    if ranks is None or ranks.world_size == 1:
        return own
    store = runs.default_store()
    if store is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store, which the job is about to join too.
        with suppress(RuntimeError, LookupError, ValueError):
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = vars(torch.distributed)["TCPStore"](
                address, port, is_master=False, timeout=_STORE_TIMEOUT
            )
    if store is not None:
        return runs.agree(store, "scripts", ranks.global_rank, own)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # The job will make a store of its own, on a port that torchrun has just picked for this attempt.
        attempt = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
        return f"torchrun-{zlib.crc32(repr(attempt).encode()):08x}"
    if _is_one_of_sruns_tasks():
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
        return "-".join(["slurm", *(str(_number(name) or 0) for name in names)])
    return own
