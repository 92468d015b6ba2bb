"""Every private name of torch and Lightning that this package relies on.

`tests/test_private_names.py` fails when one of them moves. This module imports neither library at
the top, because every Trainer loads it.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from types import CodeType

    import torch

# Code that gives a label to the work under it: a path under the package's folder, a function or
# None for all of them, the label, and the kind of marker (see rust/recorder/src/sites/rules.rs).
LIGHTNING_MARKERS = (
    ("trainer/call.py", "_call_and_handle_interrupt", "lightning", "starts"),
    ("trainer/trainer.py", "_run", "lightning", "starts"),
    ("loops/optimization/automatic.py", "_optimizer_step", "optimizer.step", "starts"),
    ("loops/optimization/automatic.py", "closure", "lightning", "starts"),
    ("loops/optimization/automatic.py", "zero_grad_fn", "zero_grad", "starts"),
    ("loops/optimization/automatic.py", "backward_fn", "backward", "starts"),
    ("loops/fetchers.py", None, "dataloader", "names"),
    ("strategies/strategy.py", "batch_to_device", "batch_to_device", "names"),
    ("strategies/strategy.py", "teardown", "model_to_device", "names"),
    ("strategies/", "model_to_device", "model_to_device", "names"),
    ("trainer/trainer.py", "save_checkpoint", "checkpoint", "names"),
    ("overrides/distributed.py", "prepare_for_backward", "ddp", "communicates"),
)
TORCH_MARKERS = (
    ("utils/data/", None, "dataloader", "names"),
    ("nn/parallel/distributed.py", None, "ddp", "communicates"),
    ("distributed/fsdp/", None, "fsdp", "communicates"),
    ("distributed/_composable/fsdp/", None, "fsdp", "communicates"),
)

# The last word of the names of Lightning's profiler actions, and what each action is.
_ACTIONS = {
    "train_dataloader_next": "fetch",
    "val_next": "fetch",
    "test_next": "fetch",
    "predict_next": "fetch",
    "on_before_batch_transfer": "before_transfer",
    "batch_to_device": "transfer",
    "training_step": "step",
    "validation_step": "step",
    "test_step": "step",
    "predict_step": "step",
}
_BARE_ACTIONS = {
    "run_training_epoch": "epoch",
    "run_training_batch": "training_batch",
    "optimizer_step": "manual_optimizer_step",
    "save_checkpoint": "checkpoint",
}

# What Lightning sets on every callback. They are bound methods of the model.
INJECTED_INTO_CALLBACKS = ("log", "log_dict")


def action_kind(action: str) -> str | None:
    if action.startswith("["):
        return _ACTIONS.get(action.rpartition(".")[2])
    return _BARE_ACTIONS.get(action)


def intercept_profiler_argument(namespace: str, prepare: Callable[[Any, Any], Any]) -> None:
    """Lightning's table of profiler names is a local variable, so its function has to be wrapped."""
    setup: Any = sys.modules[f"{namespace}.trainer.setup"]
    original = setup._init_profiler
    if getattr(original, "intercepted_by_memprof", False):
        return

    @functools.wraps(original)
    def init_profiler(trainer: Any, profiler: Any, *args: Any, **kwargs: Any) -> Any:
        return original(trainer, prepare(trainer, profiler), *args, **kwargs)

    vars(init_profiler)["intercepted_by_memprof"] = True
    setup._init_profiler = init_profiler


def add_callback(trainer: Any, callback: object) -> None:
    """Keeps checkpoint callbacks last, as Lightning does."""
    trainer.callbacks = trainer._callback_connector._reorder_callbacks([*trainer.callbacks, callback])


def trainer_of_profiler(profiler: Any) -> Any:
    """Only known from just before Lightning calls the profiler's `setup`."""
    return profiler._lightning_module.trainer


def default_store() -> Any:
    import torch.distributed

    return torch.distributed.distributed_c10d._get_default_store()


def module_call_code() -> CodeType:
    """The code that every module call runs, with the module as its first local variable."""
    import torch

    return torch.nn.Module._wrapped_call_impl.__code__


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    managed = ("_parameters", "_buffers", "_modules", "_trainer")
    return {name: value for name, value in vars(module).items() if name not in managed}


def without_torch_function() -> AbstractContextManager[Any]:
    """Keeps tensor subclasses and modes, which are users' code, from seeing our reads."""
    import torch

    disabled: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return disabled


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def cuda_stats(index: int) -> dict[str, Any]:
    """`torch.cuda.memory_stats` without its flattening, which takes six times as long."""
    import torch

    return torch._C._cuda_memoryStats(index)


def has_cuda_context(index: int) -> bool:
    import torch

    return torch._C._cuda_hasPrimaryContext(index)
