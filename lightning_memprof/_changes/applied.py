"""Reads changes as `plan` spells them, and makes them on a model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._changes import chunk
from lightning_memprof._changes.checkpoint import Checkpoint
from lightning_memprof._changes.override import Override, Undo, override
from lightning_memprof._internals import deepspeed as deepspeed_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._internals.lightning import outside_fabric
from lightning_memprof._vocabulary import Framework

_DATA_PARALLEL = "DataParallel's replicas would all call the first GPU's module. Use DistributedDataParallel"
_COMPILED = "it runs under torch.compile, which decides for itself what is saved"
_switch_compiler = torch_internals.compiler_switch()


def parse(given: Iterable[str | Sequence[str]], framework: Framework) -> tuple[str, ...]:
    """One string for each change. One that only the user can make is refused, with what to type."""
    texts = [text for each in given for text in (each if isinstance(each, list | tuple) else [each])]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(
                f'A change is a string, such as "checkpoint=net.layers.*", and not {type(text).__name__}.'
            )
    return tuple(_native.changes_to_make(texts, framework))


class Applied:
    """The changes that `apply` has made. `remove()`, or the end of a `with` block, takes them back."""

    __module__ = "lightning_memprof"

    def __init__(self, model: torch.nn.Module, changes: tuple[str, ...]) -> None:
        self.changes = changes
        # All are checked before any is made.
        self._undo: list[Undo] = [
            override(
                module,
                forward=functools.partial(_forward, refuse, change),
                **{torch_internals.REPLICATES: functools.partial(_replicate, refuse)},
            )
            for module, refuse, change in _replacements(model, changes)
        ]

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Applied:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.remove()


def apply(model: torch.nn.Module, *changes: str | Sequence[str]) -> Applied:
    """Makes changes that `plan` names, such as "checkpoint=layers.*" and "chunk=8", for Fabric or a plain loop.

    What the model learns stays the same. Its `state_dict`, its pickles and its copies are those of a plain model.

    Raises:
        ValueError: A change is malformed, matches nothing, cannot be made on this model, or is a setting that you
            must make yourself. The model is then as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"apply() takes the model first, and then the changes. It got {type(model).__name__}."
        )
    return Applied(model, parse(changes, "script"))


Refuse = Callable[[str], str]


def _replacements(
    model: torch.nn.Module, changes: tuple[str, ...]
) -> list[tuple[torch.nn.Module, Refuse, Any]]:
    root = torch_internals.unwrapped(outside_fabric(model))
    modules = dict(root.named_modules(remove_duplicate=False))
    found: list[tuple[str, str, Any]] = []
    for change in changes:
        name, _, value = change.partition("=")
        if name == "chunk":
            if not (heads := chunk.heads(root.named_modules())):
                raise ValueError(
                    f"{change} needs a torch.nn.Linear that makes the logits, and the model has none."
                )
            pending: weakref.WeakSet[chunk.HeadCall] = weakref.WeakSet()
            found += ((change, path, chunk.Chunk(path, int(value), pending)) for path, _ in heads)
        elif name == "checkpoint":
            called = [
                path
                for path, each in modules.items()
                if type(each).forward is not torch.nn.Module.forward or "forward" in vars(each)
            ]
            paths = _native.matching_modules(value, called, type(root).__name__)
            found += ((change, path, Checkpoint(path)) for path in paths)
    outer = [
        each
        for each in model.modules()
        if isinstance(each, torch.nn.DataParallel) or torch_internals.is_compiled(each)
    ]
    enclosing = {id(part): each for each in outer for part in each.modules()}
    made: dict[tuple[int, type], tuple[torch.nn.Module, Refuse, Any]] = {}
    for change, path, replacement in found:
        module, refuse = (
            modules[path],
            functools.partial("{} cannot be applied to {}: {}.".format, change, path),
        )
        if (reason := _obstacle(module, enclosing.get(id(module)), replacement)) is not None:
            raise ValueError(refuse(reason))
        made.setdefault((id(module), type(replacement)), (module, refuse, replacement))
    return list(made.values())


def _obstacle(module: torch.nn.Module, enclosing: torch.nn.Module | None, replacement: Any) -> str | None:
    if isinstance(enclosing, torch.nn.DataParallel):
        return _DATA_PARALLEL
    if enclosing is not None:
        return "it is TorchScript" if isinstance(enclosing, torch.jit.ScriptModule) else _COMPILED
    if isinstance(replacement, chunk.Chunk) and not isinstance(vars(module).get("forward"), Override | None):
        return "something else has replaced its forward"
    return _sharding_obstacle(module)


def _sharding_obstacle(module: torch.nn.Module) -> str | None:
    if any(deepspeed_internals.PARTITION in vars(each) for each in module.parameters()):
        return "DeepSpeed's ZeRO-3 gathers and releases its weights by a schedule that the change would upset"
    return None


@torch_internals.never_compiled
def _forward(
    refuse: Refuse, change: Any, module: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A model can be compiled or partitioned after the changes were made."""
    if torch.is_grad_enabled():
        _switch_compiler(compiler := _switch_compiler(None))
        if (reason := _sharding_obstacle(module) if compiler is None else _COMPILED) is not None:
            raise RuntimeError(refuse(reason))
    return change(module, forward, *args, **kwargs)


def _replicate(refuse: Refuse, *_: Any) -> None:
    raise RuntimeError(refuse(_DATA_PARALLEL))
