"""What a plain loop's driver learns from Lightning Fabric."""

from __future__ import annotations

import weakref
from typing import Any

from lightning_memprof._core.identity import Identity
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._options import Options
from lightning_memprof._probes.settings import Settings
from lightning_memprof._storage import runs, urls


class FabricJob:
    """It is made in each rank's process, once that has been launched."""

    def __init__(self, fabric: Any, options: Options, root: str, run_id: str) -> None:
        self.fabric = weakref.ref(fabric)
        self.options = options
        precision = str(fabric.strategy.precision.precision)
        self.settings = Settings(
            precision=precision,
            mixed_precision=precision.endswith("mixed"),
            strategy_name=lightning_internals.strategy_name(fabric),
        )
        run_id, root = runs.of_all_ranks(run_id, root, fabric.global_rank, fabric.world_size)
        self.root = urls.absolute(root)
        self.identity = Identity(
            run_id=run_id,
            global_rank=fabric.global_rank,
            local_rank=fabric.local_rank,
            world_size=fabric.world_size,
            stage="script",
            framework="fabric",
            training_device=str(fabric.device),
            strategy=type(fabric.strategy).__name__,
            local_ranks=getattr(fabric.strategy, "num_processes", 1) or None,
        )
