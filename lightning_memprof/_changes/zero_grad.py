"""`zero-grad-first`: the gradients that Lightning is about to release after forward go before it."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memprof._changes import code
from lightning_memprof._internals import containers
from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals.override import Undo, override
from lightning_memprof._internals.python import package_of

# torch's functions that read the gradients of the parameters that they are given.
_READ_GRADIENTS = frozenset({"clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"})


def obstacle(trainer: Any) -> str | None:
    """Why the job could tell the difference, or gains nothing."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return "under manual optimization the job releases them. Call zero_grad() after the optimizer's step"
    for optimizer in trainer.optimizers:
        if (
            type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad
            and package_of(type(optimizer)) != "torch"
        ):
            return f"{type(optimizer).__name__} has a zero_grad of its own"
    if code.functions_under(module.optimizer_zero_grad, None):
        return "the LightningModule has an optimizer_zero_grad of its own"
    between = [
        (module, "training_step"),
        *((each, "on_before_zero_grad") for each in (module, *trainer.callbacks)),
    ]
    for owner, hook in between:
        if any(_reads_gradients(getattr(owner, hook, None), owner)):
            return f"{type(owner).__name__}.{hook} reads .grad, and would miss the last step's gradients"
    return None


def _reads_gradients(hook: object, owner: object) -> Iterator[bool]:
    codes = code.codes_under(hook, type(owner))
    # And the methods of the owner's attributes that those name, as in `self.pruner.step()`.
    names = {name for each, _ in codes for name in each.co_names}
    tables = torch_internals.attribute_tables(owner)
    for kind in (each for table in tables for each in containers.classes(table, names).values()):
        for method in (inspect.getattr_static(kind, name, None) for name in (*names, "__call__")):
            codes += code.codes_under(method, kind)
    for each, variables in codes:
        yield not _READ_GRADIENTS.isdisjoint(each.co_names)
        yield "grad_norm" in each.co_names and "grad_norm" in variables
        for before, step in itertools.pairwise(dis.get_instructions(each)) if "grad" in each.co_names else ():
            yield (step.opname, step.argval) == ("LOAD_ATTR", "grad") and before.argval not in (
                "autograd",
                "func",
            )


class ZeroGradFirst:
    """Lightning alone knows which batches begin a cycle of accumulation, so this listens for its decision."""

    def __init__(self, trainer: Any) -> None:
        self._releases = self._is_checked = False
        owner, name = lightning_internals.zero_grad_planner(trainer)
        self.undo: Undo = override(owner, **{name: self._hear})

    def _hear(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        zero_grad = original(*args, **kwargs)
        self._releases = zero_grad is not None
        return zero_grad

    def before_forward(self, trainer: Any) -> None:
        if not self._is_checked and (reason := obstacle(trainer)) is not None:
            raise ValueError(f"zero-grad-first cannot be applied: {reason}.")
        self._is_checked = True
        if self._releases:
            trainer.optimizers[0].zero_grad()
