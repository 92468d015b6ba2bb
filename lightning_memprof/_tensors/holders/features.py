"""Recognizes the features of libraries that keep tensors where the job cannot clear them.

The path to such a tensor is private, so the advice has to name the call that put it there.
"""

from __future__ import annotations

import itertools
from typing import Any

from lightning_memprof._internals import containers
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._tensors.holders import links
from lightning_memprof._tensors.holders.trail import Trail
from lightning_memprof._vocabulary import Feature

# A module with more hooks of one kind than this is given a new one again and again.
_FEW_HOOKS = 3
_BY_CLASS: dict[int, Feature] = {id(links.CACHE): "cache", id(itertools.cycle): "cycle", id(links.TEE): "tee"}


def behind(value: Any, trail: Trail) -> Feature | None:
    """The feature that keeps what lies behind `value`, to which `trail` leads."""
    if trail.feature == "hyperparameters":
        return trail.feature
    if issubclass(type(value), dict):
        attribute = trail.path.rpartition(".")[2]
        is_logged = attribute == lightning_internals.LOGGED_HYPERPARAMETERS and trail.root_kind == "trainer"
        saved = (lightning_internals.HYPERPARAMETERS, lightning_internals.COPIED_HYPERPARAMETERS)
        if is_logged or attribute in saved:
            return "hyperparameters"
        if attribute in torch_internals.HOOK_TABLES and containers.length(value) > _FEW_HOOKS:
            return "hooks"
        if lightning_internals.holds_logged_values(type(value)):
            return "log"
    # A long container inside a cached value or a hook is what grows, and the feature only leads to it.
    return _BY_CLASS.get(id(type(value)), None if containers.length(value) > links.SHORT else trail.feature)


def copies_data(trail: Trail) -> bool:
    """Whether what lies on the trail is a second copy, even if it is of a dataset."""
    is_the_original = f".{lightning_internals.HYPERPARAMETERS}[" in f"{trail.path}["
    return trail.feature == "hyperparameters" and not is_the_original


def arguments(saved: Any, trail: Trail) -> list[tuple[Any, Trail]] | None:
    """If `saved` is the table of `save_hyperparameters`, each value with a trail that has its name."""
    if trail.feature != "hyperparameters" or trail.argument is not None:
        return None
    return [
        (value, trail._replace(path=f'{trail.path}["{name}"]', argument=name))
        for name, value in containers.items(saved)
        if type(name) is str and links.may_hold(value)
    ]
