"""The names of Hugging Face's Trainer that this package relies on, beyond those of its callbacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_memprof._internals.python import package_of

# The function that evaluates, and its variables that gather every batch's results.
EVALUATION_LOOP = "evaluation_loop"
GATHERED = ("all_preds", "all_labels", "all_inputs", "all_losses")
SAVE_CHECKPOINT = "_save_checkpoint"
_CACHE_LISTS = ("layers", "key_cache", "value_cache")


def optimizers_of(trainer: Any) -> list[Any]:
    """Without accelerate's wrapper, which has no state of its own."""
    optimizer = trainer.optimizer
    while package_of(type(optimizer)) == "accelerate" and "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    return [] if optimizer is None else [optimizer]


def callbacks_of(trainer: Any) -> list[Any]:
    callbacks: list[Any] = trainer.callback_handler.callbacks
    return callbacks


def makes_own_optimizer(trainer: Any) -> bool:
    """Whether the Trainer ignores its arguments' `optim`. It must be asked before it first trains."""
    makers = (getattr(type(trainer), name) for name in ("create_optimizer", "create_optimizer_and_scheduler"))
    is_given = trainer.optimizer is not None or getattr(trainer, "optimizer_cls_and_kwargs", None) is not None
    return is_given or any(not each.__module__.startswith("transformers.") for each in makers)


def is_cache(kind: type) -> bool:
    """Whether it is a cache of keys and values, or one layer's part of that."""
    return any("Cache" in base.__name__ and package_of(base) == "transformers" for base in kind.__mro__)


def cache_entries(values: Iterable[Any]) -> Iterator[list[Any]]:
    """The lists that have an entry for each layer, in the caches among `values`."""
    for attributes in (vars(each) for each in values if is_cache(type(each))):
        yield from (each for name in _CACHE_LISTS if type(each := attributes.get(name)) is list)
        yield from cache_entries(attributes.values())


def cache_indices(module: Any) -> set[int]:
    """The entries of a cache that a module's parts use: `layer_idx`, `kv_shared_layer_index` and such."""
    attributes = (item for part in module.modules() for item in vars(part).items())
    return {value for name, value in attributes if type(value) is int and "layer_i" in name}
