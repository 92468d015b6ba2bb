"""The names of Hugging Face's Trainer that this package relies on, beyond those of its callbacks."""

from __future__ import annotations

from typing import Any

from lightning_memprof._internals.python import package_of

# The function that evaluates, and its variables that gather every batch's results.
EVALUATION_LOOP = "evaluation_loop"
GATHERED = ("all_preds", "all_labels", "all_inputs", "all_losses")
SAVE_CHECKPOINT = "_save_checkpoint"


def optimizers_of(trainer: Any) -> list[Any]:
    """Without accelerate's wrapper, which has no state of its own."""
    optimizer = trainer.optimizer
    while package_of(type(optimizer)) == "accelerate" and "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    return [] if optimizer is None else [optimizer]


def callbacks_of(trainer: Any) -> list[Any]:
    callbacks: list[Any] = trainer.callback_handler.callbacks
    return callbacks
