"""What the diagnoses need to know of a Trainer: where its objects are, and how it is set up."""

from __future__ import annotations

import math
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_memprof._drivers.batch_size import batch_size
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes.settings import Settings
from lightning_memprof._tensors import storages
from lightning_memprof._tensors.holders import Root
from lightning_memprof._vocabulary import StageKind

# How the Trainer's attributes begin, for the evaluation that a stage does.
_PREFIXES = {"fit": "val", "validate": "val", "test": "test", "predict": "predict", "tune": "val"}


def roots(trainer: Any, model: Any) -> list[Root]:
    loops = lightning_internals.loops_of(trainer)
    return [
        Root("trainer.optimizers", trainer.optimizers, "optimizer", "model"),
        *(
            Root(f"trainer.{name}", loaders, "loader", "dataset")
            for name, loaders in lightning_internals.loaders_of(trainer)
        ),
        Root("model", model, "model"),
        Root("datamodule", getattr(trainer, "datamodule", None), "data_module", "dataset"),
        *(Root(f"trainer.callbacks[{type(each).__name__}]", each, "callback") for each in trainer.callbacks),
        Root("trainer.strategy", trainer.strategy, "trainer", "model"),
        *(
            Root(f"trainer.{name}", loop, "predictions" if loop is trainer.predict_loop else "trainer")
            for name, loop in loops
        ),
        Root("trainer", trainer, "trainer"),
    ]


def settings(trainer: Any, stage: StageKind, batch: int | None, eval_batch: int | None) -> Settings:
    precision = str(trainer.precision)
    common = Settings(
        eval_batch_size=eval_batch, mixed_precision=precision.endswith("mixed"), precision=precision
    )
    if stage != "fit":
        steps = _count(math.inf if stage == "tune" else getattr(trainer, f"num_{_PREFIXES[stage]}_batches"))
        return common._replace(epoch_steps=steps, total_steps=steps)
    epoch = _count(trainer.num_training_batches)
    limits = []
    if epoch is not None and (trainer.max_epochs or -1) >= 0:
        limits.append((trainer.max_epochs - trainer.current_epoch) * epoch)
    if trainer.max_steps >= 0:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    wrapper = trainer.strategy.model
    is_ddp = isinstance(wrapper, DistributedDataParallel)
    return common._replace(
        batch_size=batch,
        epoch_steps=epoch,
        validation_steps=_count(trainer.num_val_batches),
        total_steps=_count(min(limits, default=math.inf)),
        autocast_cache=_caches_casts(trainer.precision_plugin),
        sanity_check=bool(_count(trainer.num_sanity_val_batches)),
        accumulation=_count(trainer.accumulate_grad_batches),
        manual_optimization=not trainer.lightning_module.automatic_optimization,
        clips_gradients=bool(trainer.gradient_clip_val),
        bucket_view=bool(wrapper.gradient_as_bucket_view) if is_ddp else None,
    )


def _caches_casts(plugin: Any) -> bool | None:
    """Only Lightning's own plugin is asked, since a subclass's method is the job's code."""
    is_lightnings = type(plugin).__name__ == "MixedPrecision"
    return torch_internals.caches_casts(plugin.autocast_context_manager()) if is_lightnings else None


def _count(batches: float | list[float]) -> int | None:
    total = sum(batches) if isinstance(batches, list) else batches
    return int(total) if 0 < total < 2**62 else None


def samples_in(trainer: Any, stage: StageKind, batch: Any, *, trains: bool) -> int | None:
    loader = trainer.train_dataloader if trains else getattr(trainer, f"{_PREFIXES[stage]}_dataloaders")
    return batch_size(batch, storages.attributes(loader).get("batch_size"))
